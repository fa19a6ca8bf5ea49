"""What is kept, what happens when it is damaged, and the mirror."""

import json
import os
import random
import shutil
import subprocess
import threading
import time
from contextlib import suppress

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import llm
from llm.checkpoint import store
from llm.checkpoint.manifest import Checkpoint
from llm.checkpoint.mirror import Mirror, MirrorError
from llm.cli import export
from llm.engine.fsdp import FsdpEngine
from llm.errors import Damaged, UserError
from llm.prep.bpe import train_bpe
from llm.train import loop
from llm.train.loop import train
from llm.train.records import wind_back
from tests.support import CPU, VOCAB, checksums, curve, forked, given, metrics, prose, saved_steps, wait_for

SHORT = {"train.steps": 8, "checkpoint.every": 2, "model.num_layers": 2, "log.sample_tokens": 0}


@pytest.fixture(scope="module")
def straight(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("straight")
    train(given(SHORT | {"out": str(out), "data.path": str(shards.folder)}), CPU)
    return out


def assert_same_run(run, straight):
    assert (curve(run), checksums(run)) == (curve(straight), checksums(straight))


def flip(path, at, bit=1):
    data = bytearray(path.read_bytes())
    data[at] ^= bit
    path.write_bytes(data)


def test_kills_at_random_moments_change_nothing(run, tmp_path):
    """Set KILLS for more of them."""
    num_kills, rng = int(os.environ.get("KILLS", 8)), random.Random(0)
    changes = SHORT | {"train.steps": 40 * num_kills, "checkpoint.every": 3, "checkpoint.keep": 1, "eval.every": 7}
    config, whole = run(changes | {"checkpoint.mirror": str(tmp_path / "mirror")}), tmp_path / "whole"

    def lives(config, seconds):
        (process := forked().Process(target=train, args=(config, CPU))).start()
        process.join(seconds)
        process.kill()
        process.join()
        return process.exitcode

    lives(run({"out": str(tmp_path / "warm"), "train.steps": 1}), None)
    began = time.monotonic()
    assert lives(run(changes | {"out": str(whole)}), None) == 0
    life = (time.monotonic() - began) / num_kills  # on average half of this, so the run outlasts the kills
    codes = [lives(config, rng.uniform(0, life)) for _ in range(num_kills)]
    assert set(codes) <= {0, -9} and codes.count(-9) > num_kills / 2
    print(f"{codes.count(-9)} kills, reaching step {saved_steps(config.out)[-1:]}")
    assert lives(config, None) == 0
    assert_same_run(config.out, whole)
    assert checksums(tmp_path / "mirror") == checksums(whole)


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_own_step(run, tmp_path, monkeypatch):
    train(run(SHORT | {"out": str(tmp_path / "stopped"), "train.stop_at_step": 4}), CPU)
    later, write, step = threading.Event(), store.write_tensors, FsdpEngine.train_step

    def noted(engine, *args):
        if engine.optimizer.count == 6:
            later.set()
        return step(engine, *args)

    monkeypatch.setattr(FsdpEngine, "train_step", noted)
    monkeypatch.setattr(store, "write_tensors", lambda *args: later.wait(60) and write(*args))
    train(run(SHORT | {"checkpoint.every": 4}), CPU)
    assert checksums(tmp_path / "run/checkpoints/step-000004") == checksums(tmp_path / "stopped")


def scripted_validation(monkeypatch, losses):
    losses = iter(losses)
    monkeypatch.setattr(loop, "validate", lambda *args: dict.fromkeys(("val_loss", "val_bpb"), next(losses)))


def test_the_latest_and_the_best_are_kept(run, tmp_path, monkeypatch):
    scripted_validation(monkeypatch, [5, 4, 4.5, 3, 3.5, 3.6])
    train(run(SHORT | {"train.steps": 30, "checkpoint.every": 6, "checkpoint.keep": 2, "eval.every": 5}), CPU)
    assert saved_steps(tmp_path / "run") == [20, 24, 30]


def test_a_run_stops_early_whether_or_not_it_was_paused(run, tmp_path, monkeypatch):
    scripted_validation(monkeypatch, [5, 4, 4.5, 9, 4.2, 3.9, 4, 4, 4])  # the 9 is that of the pause
    changes = SHORT | {"train.steps": 100, "checkpoint.keep": 1, "eval.every": 2, "eval.patience": 2}
    train(run(changes | {"train.stop_at_step": 7}), CPU)
    assert train(run(changes), CPU)["step"] == 8 and saved_steps(tmp_path / "run") == [4, 8]
    assert train(run(changes), CPU) == {"step": 8}
    assert train(run(changes | {"eval.patience": 3}), CPU)["step"] == 16


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "optimizer-00000.safetensors", 1000),
    "flipped": lambda folder: flip(folder / "model-00000.safetensors", -100),
    "missing": lambda folder: (folder / "model-00000.safetensors").unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "empty manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
    "tokenizer": lambda folder: flip(folder / "tokenizer/tokenizer_config.json", 8),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(run, straight, tmp_path, damage, caplog):
    train(run(SHORT | {"train.stop_at_step": 6}), CPU)
    DAMAGE[damage](tmp_path / "run/checkpoints/step-000006")
    train(run(SHORT), CPU)
    assert "checkpoints/step-000006/" in caplog.text and "Using the one before" in caplog.text
    assert (tmp_path / "run/checkpoints/damaged-step-000006/tokenizer").is_dir()
    assert_same_run(tmp_path / "run", straight)


def test_no_flipped_bit_changes_what_a_manifest_says(straight, tmp_path):
    folder, rng = shutil.copytree(Checkpoint.find(straight).folder, tmp_path / "copy"), random.Random(0)
    path, good = folder / "manifest.json", Checkpoint(folder).manifest
    for at in [*range(30, 60), *rng.sample(range(path.stat().st_size), 200)]:
        flip(path, at, bit := 1 << rng.randrange(8))
        with suppress(Damaged):
            assert Checkpoint(folder).manifest == good
        flip(path, at, bit)


def test_a_swapped_tokenizer_is_refused_with_both_fingerprints(straight, tokenizer, tmp_path):
    folder = shutil.copytree(Checkpoint.find(straight).folder, tmp_path / "copy")
    (other := train_bpe([prose(i).upper() for i in range(20)], VOCAB)).save(folder / "tokenizer")
    for use in (lambda: llm.load(folder).generate("a"), lambda: export.command(str(folder), tmp_path / "hf")):
        with pytest.raises(UserError, match=f"{other.fingerprint}.*{tokenizer.fingerprint}"):
            use()


@pytest.mark.parametrize("name", ["exp_avg_sq.norm.weight", "updates", "expert_loads"])
def test_a_run_does_not_resume_without_all_of_its_state(run, straight, tmp_path, name):
    path = Checkpoint.find(shutil.copytree(straight, tmp_path / "run")).folder / "manifest.json"
    manifest = json.loads(path.read_text())
    [file] = [file for file in manifest["files"] if file["group"] == "optimizer"]
    del file["boxes"][name], manifest["checksum"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=f"lacks all or part of {name}"):
        train(run(SHORT | {"train.steps": 9}), CPU)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(run, tmp_path):
    train(run(SHORT | {"train.stop_at_step": 2}), CPU)
    flip(weights := tmp_path / "run/checkpoints/step-000002/model-00000.safetensors", -1)
    for _ in range(2):
        with pytest.raises(UserError, match=r"model-00000.safetensors is damaged.*nothing was changed"):
            train(run(SHORT), CPU)
    flip(weights, -1)
    assert len(metrics(tmp_path / "run")) == 2 and train(run(SHORT), CPU)["step"] == 8


@pytest.mark.parametrize("room", [0, 300_000])
def test_a_full_disk_loses_nothing(run, straight, tmp_path, request, room):
    (disk := tmp_path / "run").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", disk], check=True))
    train(run(SHORT | {"train.stop_at_step": 2}), CPU)
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
    with pytest.raises((UserError, OSError), match="No space left"):
        train(run(SHORT), CPU)
    assert [path.name for path in (disk / "checkpoints").iterdir()] == ["step-000002"]
    (disk / "filler").unlink()
    train(run(SHORT), CPU)
    assert_same_run(disk, straight)


def test_winding_back_drops_later_and_broken_lines(tmp_path):
    good = b'{"step": 1}\n{"step": 2}\n'
    for tail in (b"", b'{"step": 3}\n', b'{"step": 3}\n{"ste', b"\0\0\0\n\0", b'{"step": 2}'):
        (tmp_path / "metrics.jsonl").write_bytes(good + tail)
        wind_back(tmp_path, 2)
        assert (tmp_path / "metrics.jsonl").read_bytes() == good


@pytest.fixture
def mirrored(tmp_path):
    return SHORT | {"checkpoint.mirror": f"memory://{tmp_path.name}/run"}


def test_a_run_resumes_from_its_mirror_on_an_empty_disk(run, straight, mirrored, tmp_path):
    train(run(mirrored | {"train.stop_at_step": 5}), CPU)
    shutil.rmtree(tmp_path / "run")
    train(run(mirrored), CPU)
    assert_same_run(tmp_path / "run", straight)
    assert Mirror(mirrored["checkpoint.mirror"]).steps() == [5, 6, 8]


def test_the_mirror_and_the_disk_stand_in_for_each_other(run, straight, mirrored, tmp_path, caplog):
    train(run(mirrored | {"train.stop_at_step": 6}), CPU)
    fs, root = fsspec.url_to_fs(mirrored["checkpoint.mirror"])
    for step in (2, 4, 6):
        flip(tmp_path / f"run/checkpoints/step-00000{step}/model-00000.safetensors", -1)
    fs.pipe(f"{root}/checkpoints/step-000006/model-00000.safetensors", b"short")
    train(run(mirrored), CPU)
    assert "The mirror's copy of step 6" in caplog.text
    assert_same_run(tmp_path / "run", straight)


def test_a_mirror_that_fails_stops_nothing_and_catches_up(run, mirrored, monkeypatch, caplog):
    def fail(*args):
        raise MirrorError("It is down.")

    with monkeypatch.context() as patch:
        patch.setattr(Mirror, "put", fail)
        assert train(run(mirrored), CPU)["step"] == 8 and "only on the local disk" in caplog.text
    train(run(mirrored), CPU)
    assert Mirror(mirrored["checkpoint.mirror"]).manifest(8).position.finished


def test_a_mirror_that_is_not_this_runs_is_refused(run, mirrored, tmp_path):
    train(run(mirrored | {"out": str(tmp_path / "other"), "train.stop_at_step": 2}), CPU)
    train(run(SHORT | {"train.stop_at_step": 4}), CPU)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("mine")
    for url, message in (
        (mirrored["checkpoint.mirror"], "holds another run"),
        (str(tmp_path / "run"), "the run folder itself"),
        (str(tmp_path / "mine"), "not a run's"),
        ("memory://runs[12]", "as a pattern"),
        ("nowhere://x", "Protocol not known"),
    ):
        with pytest.raises(UserError, match=message):
            train(run(SHORT | {"checkpoint.mirror": url}), CPU)


def test_a_new_run_does_not_take_over_a_mirror(run, mirrored, tmp_path):
    train(run(mirrored | {"train.stop_at_step": 4}), CPU)
    new = mirrored | {"out": str(tmp_path / "new")}
    for change in ({"optim.lr": 0.001}, {"seed": 1}, {"cooldown_from": str(tmp_path / "run")}):
        with pytest.raises(UserError, match=f"checkpoint.mirror=.* holds .*{next(iter(change))}"):
            train(run(new | change), CPU)
    assert not list((tmp_path / "new").iterdir())


def test_a_run_that_is_behind_its_mirror_never_prunes_it(run, mirrored, tmp_path, monkeypatch, caplog):
    train(run(mirrored | {"train.stop_at_step": 2}), CPU)
    shutil.copytree(tmp_path / "run", tmp_path / "stale")
    train(run(mirrored), CPU)
    read, failures = Mirror.read, [MirrorError("It is down.")]
    monkeypatch.setattr(
        Mirror, "read", lambda *args: (_ for _ in ()).throw(failures.pop()) if failures else read(*args)
    )
    train(run(mirrored | {"out": str(tmp_path / "stale"), "train.stop_at_step": 3}), CPU)
    assert "a later step" in caplog.text and Mirror(mirrored["checkpoint.mirror"]).steps() == [4, 6, 8]


def test_a_slow_mirror_holds_up_no_save(run, mirrored, tmp_path, monkeypatch):
    put = Mirror.put
    monkeypatch.setattr(
        Mirror, "put", lambda *args: wait_for(lambda: 8 in saved_steps(tmp_path / "run"), 30) or put(*args)
    )
    train(run(mirrored | {"checkpoint.keep": 1}), CPU)
    assert saved_steps(tmp_path / "run") == Mirror(mirrored["checkpoint.mirror"]).steps() == [8]


def test_an_upload_reads_each_manifest_on_the_mirror_once(run, mirrored, monkeypatch):
    read, steps = Mirror.manifest, []
    monkeypatch.setattr(Mirror, "manifest", lambda mirror, step: steps.append(step) or read(mirror, step))
    train(run(mirrored | {"train.steps": 4}), CPU)
    assert steps == [2] and Mirror(mirrored["checkpoint.mirror"]).steps() == [2, 4]


def test_a_mirror_needs_no_option_of_its_file_system_and_trusts_no_cached_listing(tmp_path):
    class Strict(MemoryFileSystem):
        """Like SFTP it takes no other options, and like S3 it remembers listings."""

        listing = None

        def __init__(self):
            super().__init__()

        def ls(self, path, **options):
            self.listing = self.listing or super().ls(path, **options)
            return self.listing

        def invalidate_cache(self, path=None):
            self.listing = None

        _strip_protocol = classmethod(lambda cls, path: path.removeprefix("strict://"))

    fsspec.register_implementation("strict", Strict, clobber=True)
    mirror = Mirror(f"strict:///{tmp_path.name}")
    for step in (1, 2):
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{mirror.folder(step)}/manifest.json", b"{}")
        assert mirror.steps()[-1] == step
