"""From a ladder of runs to a law, and from the law to a plan."""

import json
from itertools import product

import numpy as np
import pytest

from llm.checkpoint.manifest import Checkpoint
from llm.errors import UserError
from llm.plan import ladder
from llm.plan.counts import flops_per_token
from llm.plan.fit import fit_law
from llm.plan.law_file import read_table
from llm.plan.laws import Law
from llm.report.points import read_points
from llm.train.loop import train
from llm.train.sweep import sweep
from tests.support import CPU, metrics, run_llm

TRUE = Law(1.5, 300, 900, 0.31, 0.33)


def runs(noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    sizes = product(np.geomspace(1e6, 1e9, 7).tolist(), (3, 10, 30, 100, 300))
    return [(n, ratio * n, TRUE.loss(n, ratio * n) * (1 + noise * rng.normal())) for n, ratio in sizes]


def test_a_fit_recovers_a_known_law_despite_noise_and_ruined_runs():
    points = runs(0.002)
    for index in (0, 17):
        points[index] = (*points[index][:2], 1.5 * points[index][2])
    fit = fit_law(points)
    assert (fit.law.alpha, fit.law.beta) == pytest.approx((0.31, 0.33), abs=0.02)
    assert fit.outliers == [0, 17] and fit.held_out_error < 0.01
    low, high = fit.law.loss_range(1e10, 2e11)
    assert low < fit.law.loss(1e10, 2e11) < high < 1.05 * low


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (runs()[:5], "need 8 different runs"),
        ([(n, 1e9, loss) for n, _, loss in runs()] + [(5e5 * k, 1e9, 3) for k in (1, 3)], "their tokens must"),
        ([(1e6 * 2**k, 2e7 * 2**k, 9 - k / 2) for k in range(9)], "cannot be told apart"),
        ([(n, d, 3.0) for n, d, _ in runs()], "does not fall"),
    ],
)
def test_runs_that_cannot_support_a_fit_are_refused(points, message):
    with pytest.raises(UserError, match=message):
        fit_law(points)


def test_tables_as_people_save_them(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_bytes(b'\xef\xbb\xbfName, Loss ,Params,TOKENS\r\n\r\n"a, b",2.5,125M,2e9\r\n,,,\r\n')
    assert read_table(path) == [(125e6, 2e9, 2.5)]
    for text, message in (
        ("params;tokens;loss\n1e6;1e9;3\n1e6;1e9;3,5", "line 3: loss is `3,5`"),
        ("size,tokens,loss\n1e6,1e9,3", "must begin with the columns"),
        ("params,tokens,loss\n1e6,1e9,3,5", "line 2 has 4 values"),
        ("params,tokens,loss\n1e6,1e9,nan", "line 2: loss"),
        ("params,tokens,loss\n125,1e9,3", "line 2: params"),
    ):
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            read_table(path)


def test_a_plan_follows_the_law_that_it_is_given(tmp_path):
    (tmp_path / "runs.csv").write_text("params,tokens,loss\n" + "".join(f"{n},{d},{loss}\n" for n, d, loss in runs()))
    fitted = json.loads(run_llm("fit", "runs.csv", "--out", "law.json", "--json", cwd=tmp_path).stdout)
    assert (fitted["E"], fitted["alpha"]) == pytest.approx((1.5, 0.31), rel=1e-3)
    options = "--flops 1e20 --dense --law law.json --write run.yaml --plot curve.png --json"
    plan = json.loads(run_llm("plan", *options.split(), cwd=tmp_path).stdout)
    assert plan["loss"] == pytest.approx(TRUE.loss(plan["active_params"], plan["tokens"]), rel=2e-3)
    assert plan["active_params"] == pytest.approx(TRUE.best_params(1e20), rel=0.25)
    assert f"loss: {plan['loss']:.4g}" in (tmp_path / "run.yaml").read_text() and (tmp_path / "curve.png").exists()


def test_a_config_without_a_size_is_sized_and_otherwise_kept(shards, tmp_path):
    def plan(*words):
        return run_llm("plan", *words, "--gpu", "h100", "--gpus", 8, "--hours", 2, "--json", cwd=tmp_path)

    kept = json.loads(plan("parallel.tensor=2", "model.num_experts=16", "data.seq_len=4096").stdout)["config"]
    assert (kept["parallel"]["tensor"], kept["model"]["num_experts"], kept["data"]["seq_len"]) == (2, 16, 4096)
    (tmp_path / "mix.yaml").write_text(json.dumps({"data.sources": [{"path": str(shards.folder), "weight": 2}]}))
    mixed = json.loads(plan("mix.yaml", "--write", "run.yaml").stdout)
    assert mixed["tokens"] <= 4 * shards.train.num_tokens and "weight: 2" in (tmp_path / "run.yaml").read_text()
    assert "chooses train.tokens" in plan("mix.yaml", "train.tokens=1B").stderr
    assert "needs data.seq_len" in run_llm("sweep", "mix.yaml", "--hours", 1, "--out", "sweep", cwd=tmp_path).stderr


def test_a_sweep_stays_in_its_budget_and_continues(run, tmp_path, monkeypatch):
    monkeypatch.setattr(ladder, "MAX_PASSES", 1000)
    monkeypatch.setattr(ladder, "RATIOS", (0.05, 0.3, 1.5))
    monkeypatch.setattr(ladder, "LEVELS", (1, 2, 4))
    monkeypatch.setattr(ladder, "MIN_STEPS", 1)
    config, out = run({"model.num_experts": 0, "optim.name": "adamw"}), tmp_path / "sweep"
    folders = sweep(config, out, 2e10, None, CPU)
    done = [(Checkpoint.find(folder).config, metrics(folder)) for folder in folders]
    spent = sum(lines[-1]["tokens"] * flops_per_token(own.model, 37) for own, lines in done)
    assert 0.7 * 2e10 < spent <= 2e10 and {own.optim.name for own, _ in done} == {"adamw"}
    assert sweep(config, out, 2e10, None, CPU) == folders and metrics(folders[0]) == done[0][1]
    assert [point[2] for _, point in read_points([out])[0]] == [lines[-1]["val_loss"] for _, lines in done]
    with pytest.raises(UserError, match="another config or budget"):
        sweep(config, out, 3e10, None, CPU)


def test_a_planned_run_compares_itself_with_its_plan(run, caplog):
    caplog.set_level("INFO", "llm")
    last = train(run({"train.steps": 3, "plan.loss": 2.0, "plan.tokens_per_s": 1000}), CPU)
    assert f"loss is {last['val_loss']:.2f}, {last['val_loss'] / 2 - 1:+.0%} from the plan's 2.00" in caplog.text
    assert "tokens_per_s is" in caplog.text
