"""Whole runs in one process: their records, resuming, and what a failure leaves."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import llm
from llm.checkpoint.manifest import Checkpoint, list_checkpoints
from llm.config.load import load_config
from llm.engine.fsdp import FsdpEngine
from llm.errors import UserError
from llm.files import exclusive
from llm.plan.counts import flops_per_token
from llm.prep.bpe import sample, train_bpe
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus
from llm.train import setup
from llm.train.loop import train
from tests.support import CPU, DEVICE, VOCAB, checksums, curve, engine_for, metrics, prose, write_jsonl


def test_a_run_learns_and_records_every_step(trained):
    lines = metrics(trained)
    assert [(line["step"], line["tokens"]) for line in lines] == [(step, step * 6 * 37) for step in range(1, 61)]
    assert lines[-1]["val_loss"] < 0.5 * lines[0]["loss"]
    assert sorted(line["seconds"] for line in lines) == [line["seconds"] for line in lines]
    assert "auto" not in (trained / "config.yaml").read_text()
    assert load_config(str(trained / "config.yaml")) == Checkpoint.find(trained).config


def test_validation_and_mfu_equal_a_hand_calculation(run, shards, monkeypatch):
    monkeypatch.setattr(setup, "describe_device", lambda device: DEVICE)
    config = run({"eval.tokens": 10**6, "train.steps": 3})
    last = train(config, CPU)
    lm, stream = llm.load(config.out, "fp32", "cpu"), torch.from_numpy(shards.val.tokens(0, shards.val.num_tokens))
    windows = zip(stream[:-1].split(37), stream[1:].split(37), strict=True)
    nats = sum(F.cross_entropy(lm.logits(x[None])[0], y, reduction="sum").item() for x, y in windows)
    assert last["val_loss"] == pytest.approx(nats / (len(stream) - 1), rel=1e-5)
    num_bytes = len(lm.tokenizer.decode(stream.tolist()).encode())
    assert last["val_bpb"] == pytest.approx(nats / math.log(2) / num_bytes, rel=1e-5)
    assert last["mfu"] == pytest.approx(last["tokens_per_s"] * flops_per_token(lm.model.config, 37) / 1e12)


@pytest.mark.parametrize("changes", [{"train.precision": "bf16"}, {"optim.name": "adamw", "data.mask_documents": True}])
def test_resuming_is_bitwise_exact_across_passes(run, tokenizer, tmp_path, changes):
    corpus = Corpus.find([write_jsonl(tmp_path / "a.jsonl", map(prose, range(14)))])
    small = write_shards(corpus, tokenizer, tmp_path / "shards", 0.0)
    assert 2 < 30 * 6 * 37 / small.train.num_tokens < 4
    changes = changes | {"data.path": str(small.folder), "train.steps": 30}
    train(run(changes | {"out": str(tmp_path / "straight")}), CPU)
    for stop in (7, 13, 22, None):
        train(run(changes | {"train.stop_at_step": stop}), CPU)
    assert curve(tmp_path / "run") == curve(tmp_path / "straight")
    assert checksums(tmp_path / "run") == checksums(tmp_path / "straight")
    assert not any("val_loss" in line for line in metrics(tmp_path / "run"))
    assert train(run(changes), CPU) == {"step": 30}


class Killed(BaseException):
    pass


def test_a_kill_at_any_point_of_a_save_loses_nothing(run, tmp_path, monkeypatch):
    changes = {"train.steps": 4, "checkpoint.every": 1, "checkpoint.keep": 1, "model.num_layers": 2}
    changes |= {"log.sample_tokens": 0}  # step 3 is saved beside training, and step 4 is waited for
    train(run(changes | {"out": str(tmp_path / "straight")}), CPU)
    train(run(changes | {"train.stop_at_step": 2}), CPU)
    start = shutil.move(tmp_path / "run", tmp_path / "start")
    for fatal in range(100):
        shutil.copytree(start, tmp_path / "run")
        calls = iter(range(1000))

        def deadly(function, calls=calls, fatal=fatal):
            def call(*args, **kwargs):
                if next(calls) == fatal:
                    raise Killed
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "rmdir"):
                patch.setattr(os, name, deadly(getattr(os, name)))
            try:
                train(run(changes), CPU)
                break
            except Killed:
                pass
        train(run(changes), CPU)
        assert curve(tmp_path / "run") == curve(tmp_path / "straight")
        assert checksums(tmp_path / "run") == checksums(tmp_path / "straight")
        shutil.rmtree(tmp_path / "run")
    assert 10 < fatal < 99


@pytest.mark.parametrize(
    "change",
    [
        {"optim.name": "adamw"},
        {"cooldown_from": "elsewhere"},
        {"train.batch_size": 3},
        {"data.seq_len": 20},
        {"seed": 1},
        {"model.dim": 96},
    ],
)
def test_a_change_that_would_alter_a_run_is_refused_by_name(run, trained, change):
    with pytest.raises(UserError, match=f"cannot change .*{next(iter(change))}"):
        train(run({"out": str(trained), "train.steps": 60} | change), CPU)


def test_names_do_not_depend_on_compilation_or_recomputation():
    engines = [
        engine_for({"train.compile": on, "train.recompute": mode}) for on in (False, True) for mode in ("none", "full")
    ]
    assert len({tuple(name for group in engine.state().values() for name in group) for engine in engines}) == 1


def test_a_harmless_change_takes_effect_and_autos_are_kept(run, tmp_path):
    train(run({"train.stop_at_step": 2, "optim.lr": 0.0123, "checkpoint.keep": 9}), CPU)
    train(run({"train.stop_at_step": 4, "train.micro_batch_size": 2}), CPU)
    config = Checkpoint.find(tmp_path / "run").config
    assert (config.train.micro_batch_size, config.optim.lr, config.checkpoint.keep) == (2, 0.0123, 9)


def test_resuming_on_other_data_is_refused(run, trained, tokenizer, tmp_path):
    corpus = Corpus.find([write_jsonl(tmp_path / "a.jsonl", [prose(i).upper() for i in range(20)])])
    other = train_bpe(sample(corpus, 10**6), VOCAB)
    for name, used, message in (
        ("a", other, f"{other.fingerprint}.*{tokenizer.fingerprint}"),
        ("b", tokenizer, "text"),
    ):
        write_shards(corpus, used, tmp_path / name)
        with pytest.raises(UserError, match=message):
            train(run({"out": str(trained), "data.path": str(tmp_path / name)}), CPU)


def test_a_damaged_checkpoint_is_named(trained, tmp_path):
    folder = Checkpoint.find(Path(shutil.copytree(trained, tmp_path / "run"))).folder
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"][0]["boxes"]["norm.weight"], manifest["checksum"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"lacks all or part of norm\.weight"):
        llm.load(folder)
    data = bytearray((folder / "model-00000.safetensors").read_bytes())
    data[-100] ^= 1
    (folder / "model-00000.safetensors").write_bytes(data)
    with pytest.raises(UserError, match=r"model-00000\.safetensors is damaged"):
        llm.load(folder)


def test_a_run_leaves_other_peoples_files_and_jobs_alone(run, tmp_path):
    with exclusive(tmp_path / "run"), pytest.raises(UserError, match="Another job"):
        train(run(), CPU)
    (tmp_path / "run" / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="was not written by"):
        train(run(), CPU)
    assert (tmp_path / "run" / "config.yaml").read_text() == "mine"


def test_the_records_of_a_run_without_checkpoints_are_kept(run, tmp_path):
    train(run({"train.steps": 3}), CPU)
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    train(run({"train.steps": 2}), CPU)
    assert (len(metrics(tmp_path / "run" / "earlier-1")), len(metrics(tmp_path / "run"))) == (3, 2)


def test_a_timed_run_fits_its_schedule_to_the_clock_and_resumes(run, tmp_path, monkeypatch):
    from types import SimpleNamespace

    from llm.train import loop

    clock, train_step = SimpleNamespace(now=0.0), FsdpEngine.train_step

    def six_seconds(engine, *args):
        clock.now += 6
        return train_step(engine, *args)

    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(FsdpEngine, "train_step", six_seconds)
    changes = {"train.steps": None, "train.minutes": 1, "optim.warmup_steps": 0, "optim.lr": 0.01}
    changes |= {"optim.decay_fraction": 1, "checkpoint.minutes": 0.5}
    train(run(changes | {"train.stop_at_step": 4}), CPU)
    train(run(changes), CPU)
    spent = [0, 0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9]  # each start's first step is free
    assert [line["lr"] for line in metrics(tmp_path / "run")] == pytest.approx([0.001 * (10 - n) for n in spent])
    assert [path.name for path in list_checkpoints(tmp_path / "run")] == ["step-000004", "step-000009", "step-000012"]
    assert train(run(changes), CPU) == {"step": 12}
