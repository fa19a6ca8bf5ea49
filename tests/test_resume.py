"""Changing a run's schedule as it resumes, extending it, and branching a cool-down from it."""

import itertools
import shutil
import signal

import pytest

from llm.checkpoint.manifest import Checkpoint
from llm.data.batches import Loader
from llm.errors import Interrupted, UserError
from llm.train import loop
from llm.train.loop import train
from tests.support import CPU, assert_same_curve, checksums, curve, events, metrics, on_ranks, saved_steps
from tests.test_ranks import train_on

RATE = {"optim.lr": 0.01, "optim.warmup_steps": 4, "optim.weight_decay": 0.1, "optim.expert_every": 1}
RATE |= {"model.num_layers": 2, "log.sample_tokens": 0, "checkpoint.keep": 9}


def rates(run):
    return [line["lr"] for line in metrics(run)]


def test_a_run_extended_before_its_decay_is_the_longer_run(run, tmp_path):
    train(run(RATE | {"out": str(tmp_path / "long"), "train.steps": 20}), CPU)
    train(run(RATE | {"train.steps": 12, "train.stop_at_step": 5}), CPU)
    train(run(RATE | {"train.steps": "auto", "train.tokens": 20 * 6 * 37}), CPU)
    assert (curve(tmp_path / "run"), checksums(tmp_path / "run")) == (
        curve(tmp_path / "long"),
        checksums(tmp_path / "long"),
    )
    assert "train.tokens from None to 4440" in events(tmp_path / "run", "resume")[0].text


def test_a_finished_run_warms_up_again_when_extended(run, tmp_path):
    train(run(RATE | {"train.steps": 8}), CPU)
    train(run(RATE | {"train.steps": 28, "train.stop_at_step": 10}), CPU)
    train(run(RATE | {"train.steps": "auto"}), CPU)
    assert rates(tmp_path / "run")[8:] == pytest.approx(
        [0.01 * min(1, (s - 8) / 4, (29 - s) / 14) for s in range(9, 29)]
    )


def test_a_new_rate_takes_effect(run, tmp_path):
    train(run(RATE | {"train.stop_at_step": 5}), CPU)
    train(run(RATE | {"train.stop_at_step": 6, "optim.lr": 0.002}), CPU)
    assert rates(tmp_path / "run")[-2:] == pytest.approx([0.01, 0.002])


def test_moved_shards_are_followed(run, shards, tmp_path):
    moved = str(shutil.copytree(shards.folder, tmp_path / "moved"))
    train(run(RATE | {"train.stop_at_step": 1}), CPU)
    train(run(RATE | {"train.stop_at_step": 2, "data.path": moved}), CPU)
    assert Checkpoint.find(tmp_path / "run").config.data.path == moved
    assert "data.path from" in events(tmp_path / "run", "resume")[0].text


def test_each_engine_resumes_bit_for_bit_in_bf16(run, tmp_path):
    """In FP32 the working weights are the master weights, which hides a load that fills only one of them."""
    engines, common = ("fsdp", "zero1", "zero2", "zero3"), RATE | {"train.precision": "bf16", "train.steps": 3}
    legs = [
        run(common | {"out": str(tmp_path / engine / name), "parallel.engine": engine, "train.stop_at_step": stop})
        for engine in engines
        for name, stop in (("straight", None), ("resumed", 2), ("resumed", None))
    ]
    on_ranks(2, train_on, *legs)
    for engine in engines:
        assert checksums(tmp_path / engine / "resumed") == checksums(tmp_path / engine / "straight"), engine


def test_a_length_that_is_already_behind_is_refused(run, trained):
    with pytest.raises(UserError, match=r"at step 60, .* Raise train.steps"):
        train(run({"out": str(trained), "train.steps": 20}), CPU)


def test_a_cool_down_branches_from_any_checkpoint(run, tmp_path):
    parent, branch = tmp_path / "run", tmp_path / "branch"
    train(run(RATE | {"train.steps": 100, "train.stop_at_step": 15, "checkpoint.every": 5}), CPU)
    before, start = curve(parent), str(parent / "checkpoints/step-000010")
    cooling = RATE | {"out": str(branch), "cooldown_from": start, "train.steps": 14}
    with pytest.raises(UserError, match=r"cannot change optim.lr"):
        train(run(cooling | {"optim.lr": 0.5}), CPU)
    train(run(cooling | {"train.stop_at_step": 12}), CPU)
    assert curve(parent) == before
    shutil.rmtree(parent)
    train(run(cooling), CPU)
    assert curve(branch)[:11] == before[:11]  # the same weights, optimizer and data
    assert curve(branch)[11][:3] == before[11][:3]
    assert rates(branch)[10:] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert Checkpoint.find(branch).manifest.position.finished
    with pytest.raises(UserError, match="cooled down already"):
        train(run(cooling | {"out": str(tmp_path / "again"), "cooldown_from": str(branch), "train.steps": 20}), CPU)


def test_a_signal_does_not_wait_for_a_long_validation(run, tmp_path, monkeypatch):
    read = Loader.validation

    def endless(loader, split):
        signal.raise_signal(signal.SIGTERM)
        return itertools.cycle(read(loader, split))

    monkeypatch.setattr(Loader, "validation", endless)
    monkeypatch.setattr(loop, "VALIDATION_GRACE_SECONDS", 0.05)
    with pytest.raises(Interrupted, match="SIGTERM after step 3"):
        train(run({"eval.every": 3}), CPU)
    assert saved_steps(tmp_path / "run") == [3] and "val_loss" not in metrics(tmp_path / "run")[-1]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    monkeypatch.undo()
    for out in ("run", "straight"):
        train(run({"eval.every": 3, "out": str(tmp_path / out)}), CPU)
    assert_same_curve(tmp_path / "run", tmp_path / "straight")


def test_an_interval_in_minutes_replaces_one_in_steps(run, tmp_path):
    train(run({"train.stop_at_step": 1, "checkpoint.every": 2}), CPU)
    train(run({"checkpoint.minutes": 30}), CPU)
    assert saved_steps(tmp_path / "run") == [1, 12]
