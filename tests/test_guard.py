"""Runs that go wrong must recover by themselves, and healthy ones must be left alone."""

import random

import pytest
import torch

from llm.data.batches import Loader
from llm.engine.base import Engine
from llm.errors import UserError
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus
from llm.train.loop import Trainer, train
from tests.support import CPU, checksums, curve, events, given, metrics, on_ranks, prose, saved_steps, write_jsonl

RUN = {"train.steps": 120, "model.num_layers": 2, "checkpoint.every": 10, "checkpoint.keep": 1, "log.sample_tokens": 0}
RUN |= {"eval.tokens": 5000}


@pytest.fixture(scope="module")
def clean(shards, tmp_path_factory):
    return train(given(RUN | {"out": str(tmp_path_factory.mktemp("clean")), "data.path": str(shards.folder)}), CPU)


def sabotage(patch, batches, name, change):
    """The update from each of these batches damages a weight, whenever the run reads it."""
    step, read, marked = Engine.train_step, Loader.train_step, []

    def reading(loader, number):
        micro_batches = read(loader, number)
        marked.extend([micro_batches] * (number in batches))
        return micro_batches

    def stepping(engine, micro_batches, *args):
        result = step(engine, micro_batches, *args)
        if any(micro_batches is bad for bad in marked):
            for key, piece in engine.weights.pieces().items():
                if name in key:
                    change(piece.local)
            engine.weights.publish()
        return result

    patch.setattr(Loader, "train_step", reading)
    patch.setattr(Engine, "train_step", stepping)


POISONS = {
    "nan": ("layers.1.attention.output", lambda weight: weight.fill_(torch.nan), "layer 1, whose output is not finite"),
    "destructive": ("layers.0.ffn.down", lambda weight: weight.mul_(-30), "layer 0, whose output's size"),
}


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("batch", [60, 117])  # the step of a checkpoint, and just before the end
def test_a_poisoned_run_recovers(run, clean, tmp_path, monkeypatch, poison, batch):
    sabotage(monkeypatch, [batch], *POISONS[poison][:2])
    assert train(run(RUN), CPU)["val_loss"] == pytest.approx(clean["val_loss"], rel=0.02)
    [rollback] = events(tmp_path / "run", "rollback")
    assert f"From step {batch + 1} " in rollback.text and POISONS[poison][2] in rollback.text
    assert [line["step"] for line in metrics(tmp_path / "run") if line["loss"]] == list(range(1, 121))


class Killed(BaseException):
    pass


def test_a_resume_replays_the_same_history(run, tmp_path, monkeypatch):
    sabotage(monkeypatch, [40], *POISONS["destructive"][:2])
    changes = RUN | {"train.steps": 70}
    train(run(changes | {"out": str(tmp_path / "straight"), "checkpoint.every": 1000}), CPU)
    train(run(changes | {"train.stop_at_step": 44}), CPU)  # inside the spike
    with monkeypatch.context() as patch, pytest.raises(Killed):  # once the rollback is on record
        patch.setattr("llm.train.rollback.remove_after", lambda *args: (_ for _ in ()).throw(Killed))
        train(run(changes), CPU)
    train(run(changes), CPU)
    assert len(events(tmp_path / "run", "rollback")) == 1
    assert curve(tmp_path / "run") == curve(tmp_path / "straight")
    assert checksums(tmp_path / "run") == checksums(tmp_path / "straight")


def test_lasting_trouble_stops_the_run_at_its_last_good_checkpoint(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"3 rollback.* layer 1, .* step 30 is intact"):
        sabotage(patch, range(40, 999), *POISONS["nan"][:2])
        train(run(RUN), CPU)
    assert saved_steps(tmp_path / "run")[-1] == 30 and "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()
    assert train(run(RUN | {"train.stop_at_step": 60, "optim.lr": 0.01}), CPU)["loss"] < 3


def test_a_diverging_extension_spares_the_finished_model(run, tmp_path):
    train(run(RUN | {"train.steps": 20}), CPU)
    before = checksums(tmp_path / "run")
    for _ in range(2):
        with pytest.raises(UserError, match="step 20 is intact"):
            train(run(RUN | {"optim.lr": 1e30}), CPU)
    assert checksums(tmp_path / "run") == before and len(events(tmp_path / "run", "rollback")) == 3


def test_a_rollback_finds_its_checkpoint_on_the_mirror_or_past_a_damaged_one(run, tmp_path, monkeypatch):
    sabotage(monkeypatch, [42], *POISONS["destructive"][:2])
    changes = RUN | {"train.steps": 60, "checkpoint.keep": 9, "checkpoint.mirror": f"memory://{tmp_path.name}"}
    train(run(changes | {"train.stop_at_step": 46}), CPU)
    train(run(changes | {"out": str(tmp_path / "new")}), CPU)
    (tmp_path / "run/checkpoints/step-000010/manifest.json").write_text("{")
    train(run(changes | {"checkpoint.mirror": None}), CPU)
    assert len(events(tmp_path / "new", "rollback")) == 1 and curve(tmp_path / "new") == curve(tmp_path / "run")


def sabotaged_on_rank_1(world, config):
    with pytest.MonkeyPatch.context() as patch:
        sabotage(patch, [20], "layers.1.ffn.experts", lambda weight: weight.mul_(torch.nan if world.rank else 1))
        return train(config, world)


@pytest.mark.parametrize("layout", [{"parallel.engine": "zero2"}, {"parallel.pipeline": 2}])
def test_all_ranks_roll_back_together(run, tmp_path, layout):
    on_ranks(2, sabotaged_on_rank_1, run(RUN | layout | {"train.steps": 32}))
    [rollback] = events(tmp_path / "run", "rollback")
    assert "layer 1" in rollback.text and all(line["loss"] for line in metrics(tmp_path / "run"))


def test_hard_data_is_no_spike(run, tmp_path, monkeypatch):
    read, probe, probes = Loader.train_step, Trainer._loss_on, []

    def shuffled(loader, number):
        batches = read(loader, number)
        for batch in batches if 60 <= number < 75 else ():
            batch.targets_BT[:, ::3] = batch.targets_BT[::-1, ::3]
        return batches

    monkeypatch.setattr(Loader, "train_step", shuffled)
    monkeypatch.setattr(Trainer, "_loss_on", lambda *args: probes.append(probe(*args)) or probes[-1])
    train(run(RUN | {"train.steps": 90, "optim.lr": 0.005}), CPU)
    assert probes and not events(tmp_path / "run", "rollback")


def test_healthy_runs_on_mixed_data_never_roll_back(run, tokenizer, tmp_path):
    rng = random.Random(0)
    kinds = [prose, lambda _: "ab" * 300, lambda _: "".join(rng.choices("0123456789abcdefXYZ+/", k=400))]
    texts = [f"{serial} {rng.choices(kinds, [8, 3, 1])[0](serial)}" for serial in range(300)]
    mixed = write_shards(Corpus.find([write_jsonl(tmp_path / "a.jsonl", texts)]), tokenizer, tmp_path / "shards", 0.0)
    for seed in range(10):
        changes = {"out": str(tmp_path / str(seed)), "data.path": str(mixed.folder), "seed": seed}
        changes |= {"train.batch_size": 2 + seed, "optim.name": ("muon", "adamw")[seed % 2], "checkpoint.every": None}
        train(run(RUN | changes), CPU)
        assert not events(tmp_path / str(seed), "rollback")
