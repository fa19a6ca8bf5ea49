"""What a run shows: its details, the trackers, the report, and the checks before it."""

import json
import math
import shutil
from html.parser import HTMLParser

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from llm.engine.base import Engine
from llm.errors import UserError
from llm.model import init
from llm.report.page import write_report
from llm.train import trackers
from llm.train.loop import train
from llm.train.preflight import preflight
from llm.train.records import History, read_lines
from tests.support import CPU, metrics, run_llm


class Killed(BaseException):
    pass


def test_details_describe_each_layer(trained):
    lines, by_step = list(read_lines(trained / "details.jsonl")), metrics(trained)
    assert [line["step"] for line in lines] == [1, *range(10, 61, 10)]
    for line in lines:
        assert (len(line["grad_norms"]), len(line["activation_rms"])) == (6, 5)
        assert math.hypot(*line["grad_norms"]) == pytest.approx(by_step[line["step"] - 1]["grad_norm"])
        assert [sum(loads) for loads in line["expert_loads"]] == pytest.approx([5, 5], abs=0.01)
    assert lines[0]["activation_rms"][0] == pytest.approx(1, rel=0.1)
    assert any(word in lines[-1]["sample"] for word in ("river", "boats", "the", "stones"))
    assert all(line["memory_gib"] > 0 and line["data_wait_s"] >= 0 and line["dead_experts"] >= 0 for line in by_step)


def test_trackers_follow_one_run_across_a_crash(run, tmp_path, monkeypatch, request):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    request.addfinalizer(wandb.teardown)
    changes = {"train.steps": 20, "checkpoint.every": 10, "log.wandb": "tests", "log.tensorboard": True}
    config, out, step = run(changes), tmp_path / "run", Engine.train_step

    def dying(engine, *args):
        if engine.optimizer.count == 14:
            raise Killed
        return step(engine, *args)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Engine, "train_step", dying)
        train(config, CPU)
    train(config, CPU)
    assert [(line["step"], line["tokens"]) for line in metrics(out)] == [(step, step * 222) for step in range(1, 21)]
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{History.read(out).id}.wandb"}
    written = b"".join(file.read_bytes() for file in files)
    for text in ("grad_norms/layer_3", "expert_loads/most_1", "sample", str(metrics(out)[-1]["val_loss"])[:8]):
        assert text.encode() in written
    board = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [point.step for point in board] == list(range(1, 21))
    assert [point.value for point in board] == pytest.approx([line["loss"] for line in metrics(out)])


def test_a_tracker_that_fails_or_hangs_stops_nothing(run, tmp_path, monkeypatch, caplog):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").touch()
    monkeypatch.setattr(trackers._Wandb, "__init__", lambda *args: trackers.Queue().get())
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 3)
    assert train(run({"log.tensorboard": True, "log.wandb": "tests"}), CPU)["step"] == 12
    assert "TensorBoard failed" in caplog.text


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_text_as_text(trained, tmp_path):
    nasty = '</pre><script>alert("&lt;")</script><img src=x> $\\frac$'
    other = shutil.copytree(trained, tmp_path / "<b>&run")
    with (other / "details.jsonl").open("a") as file:
        file.write(json.dumps({"step": 60, "sample": nasty}) + '\n{"step": 6')
    assert run_llm("report", trained, other, "--out", tmp_path / "page.html").returncode == 0
    page = Page(tmp_path / "page.html")
    assert nasty in page.text and "<b>&run" in page.text and not {"script", "img", "b"} & set(page.tags)
    assert page.text.count("Expert loads") == 2 and page.tags.count("svg") == 16
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_a_report_overwrites_only_a_report(trained, tmp_path):
    for _ in range(2):
        write_report([trained], tmp_path / "page.html")
    (tmp_path / "page.html").write_text("mine")
    with pytest.raises(UserError, match="was not written by"):
        write_report([trained], tmp_path / "page.html")
    with pytest.raises(UserError, match=r"has no metrics\.jsonl"):
        write_report([tmp_path], tmp_path / "other.html")


def failed_checks(config, tmp_path):
    return [finding.name for finding in preflight(config, CPU, tmp_path / "plot.png") if not finding.passed]


def test_the_checks_pass_a_sound_config_and_name_what_is_wrong(run, tmp_path, monkeypatch):
    small = {"model.num_layers": 2}
    assert failed_checks(run(small), tmp_path) == [] and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "lr_range" in failed_checks(run(small | {"optim.lr": 3}), tmp_path)
    assert failed_checks(run(small | {"optim.lr": 1e-7, "checkpoint.keep": 10**9}), tmp_path) == [
        "disk",
        "overfit",
        "lr_range",
    ]
    monkeypatch.setattr(init, "HEAD_SCALE", 5)
    assert "initial_loss" in failed_checks(run(small), tmp_path)
    assert not (tmp_path / "run").exists()
