"""`llm eval` and tasks during training, against what training logged and the harness's transformers back end."""

import json
import math
import random
import shutil
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from typer.testing import CliRunner

import llm
from llm.cli.app import app
from llm.errors import UserError
from llm.infer.harness import Backend
from llm.infer.jobs import compute_here
from llm.infer.language_model import LanguageModel
from llm.infer.likelihood import rows_of
from llm.infer.tasks import Tasks
from llm.prep.bpe import sample, train_bpe
from llm.prep.shard import write_shards
from llm.train import tasks as during
from llm.train.loop import train
from llm.train.setup import open_run
from tests.support import CPU, DEVICE, curve, metrics, on_ranks, parallel, prose, random_model

KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "word": {"output_type": "loglikelihood", "doc_to_target": " {{word}}"},
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{word}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 6},
    },
}


def write_task(folder, kind, **changes):
    rng, items = random.Random(0), []
    for serial in range(6):
        words = prose(serial).split()[2:]
        choices = [" ".join(rng.sample(words, rng.randint(1, 3))) for _ in range(3)]
        start = " ".join(words[: 2 + 3 * serial])
        items.append({"start": start, "word": words[20], "choices": choices, "label": 1, "text": prose(serial, 30)})
    if not (data := folder / "items.jsonl").exists():
        data.write_text("\n".join(map(json.dumps, items)))
    task = {"task": kind, "dataset_path": "json", "test_split": "test", "doc_to_text": "{{start}}"}
    task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    (folder / f"{kind}.yaml").write_text(json.dumps(task | KINDS[kind] | changes))
    return str(folder / f"{kind}.yaml")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return {kind: write_task(folder, kind) for kind in KINDS}


def cli(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout


def evaluated(*args):
    return json.loads(cli("eval", *args, "--json"))


def backend(lm, length=37):
    return Backend(lm.tokenizer, length, 100, partial(compute_here, lm))


def logged_tasks(line):
    return {key: value for key, value in line.items() if key.startswith("tasks/")}


def test_the_loss_is_the_one_that_training_logged(trained, shards):
    result, logged = evaluated(trained), metrics(trained)[-1]
    assert (result["loss"], result["bits_per_byte"]) == pytest.approx((logged["val_loss"], logged["val_bpb"]), 1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(logged["val_loss"]))
    assert evaluated(trained, "--data", shards.folder) == result
    assert evaluated(trained, "--tokens", "1B")["tokens"] == shards.val.num_tokens - 1
    assert 0 < abs(evaluated(trained, "--quantize", "int8")["loss"] - result["loss"]) < 0.05
    assert "bits per byte" in cli("eval", trained)


def test_so_is_that_of_a_mixture_with_masked_documents(run, corpus, tokenizer, shards, tmp_path):
    other = write_shards(corpus, tokenizer, tmp_path / "other", val=0.3)
    sources = [{"path": str(shards.folder), "weight": 3}, {"path": str(other.folder), "weight": 1}]
    config = run({"data.path": None, "data.sources": sources, "data.mask_documents": True, "train.steps": 3})
    logged, result = train(config, CPU), evaluated(config.out)
    assert result["loss"] == pytest.approx(logged["val_loss"], 1e-6)
    assert result["sources"]["other"]["bits_per_byte"] == pytest.approx(logged["val_bpb/other"], 1e-6)


def test_mistakes_are_named(trained, corpus, tokenizer, tmp_path):
    foreign = write_shards(corpus, train_bpe(sample(corpus, 10**4), 280), tmp_path / "foreign", val=0.1)
    whole = write_shards(corpus, tokenizer, tmp_path / "whole", val=0)
    (tmp_path / "list.yaml").write_text("[1]")
    for args, message in [
        (("--data", foreign.folder), f"{foreign.tokenizer.fingerprint}.*{tokenizer.fingerprint}"),
        (("--data", whole.folder), "no validation text"),
        (("--limit", 3), "No task is named"),
        (("--tokens", 0), "at least 1"),
        (("--tasks", tmp_path / "absent.yaml"), "does not exist"),
        (("--tasks", tmp_path / "list.yaml"), "could not be loaded"),
        (("--tasks", write_task(tmp_path, "word", unsafe_code=True)), "runs code"),
        (("--tasks", write_task(tmp_path, "write", generation_kwargs={"until": ["."], "typical_p": 1})), "typical_p"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluated(trained, *args)
    assert evaluated(trained, "--data", whole.folder, "--split", "train")["loss"] < math.log(tokenizer.vocab_size)


def test_a_missing_harness_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(UserError, match=r"\[eval\]"):
        Tasks(["piqa"])


ids = partial(st.lists, st.integers(0, 2), max_size=25)


@settings(max_examples=15)
@given(stem=ids(), pairs=st.lists(st.tuples(ids(min_size=1), ids()), min_size=1, max_size=6))
def test_shared_beginnings_change_no_answer(tokenizer, stem, pairs):
    lm, pairs = LanguageModel(random_model(), tokenizer, 80), [(stem + a, b) for a, b in pairs]
    answers = backend(lm, 80)._loglikelihood_tokens([(None, *pair) for pair in pairs])
    for (context, targets), (log_prob, greedy) in zip(pairs, answers, strict=True):
        logits = lm.logits([context + targets])[0, len(context) - 1 : -1]
        assert log_prob == pytest.approx(logits.log_softmax(-1)[range(len(targets)), targets].sum().item(), 1e-4)
        assert greedy == (logits.argmax(-1).tolist() == targets)


def test_choices_compute_their_context_once():
    assert list(map(len, rows_of([([7] * 20, [choice] * 5) for choice in range(4)], 64))) == [20 + 4 * 4]


def test_every_kind_of_request_is_answered_as_by_transformers(trained, files, tmp_path):
    from lm_eval.models.huggingface import HFLM

    cli("export", trained, "--out", tmp_path / "hf", "--dtype", "fp32")
    theirs = HFLM(str(tmp_path / "hf"), device="cpu", dtype="float32", max_length=37)
    ours, text = backend(llm.load(trained, "fp32", "cpu")), prose(3)
    pairs = [("", "the river"), ("Document 1", "."), ("its own ", "counsel"), (text, " boats")]
    prompts = [(prompt, {"until": ["s "], "max_gen_toks": 9}) for prompt in ("Document", "Small boats", text)]
    for kind, args in (("loglikelihood", pairs), ("loglikelihood_rolling", [(text,)]), ("generate_until", prompts)):
        requests = [Instance(kind, {}, arguments, 0) for arguments in args]
        for actual, expected in zip(getattr(ours, kind)(requests), getattr(theirs, kind)(requests), strict=True):
            assert actual == (expected if isinstance(expected, str) else pytest.approx(expected, 1e-4)), kind
    names = [files["choice"], files["word"]]
    actual = evaluated(tmp_path / "hf", "--tasks", ",".join(names), "--seq-len", 37, "--shots", 1, "--limit", 4)
    for name, scores in Tasks(names, 4, 1).score(theirs).items():
        assert {key: actual["tasks"][name][key] for key in scores} == pytest.approx(scores, 1e-4)


def test_training_logs_what_eval_gives_and_is_not_changed(run, files, tmp_path):
    changes = {"train.steps": 4, "eval.every": 2, "log.sample_tokens": 0}
    train(plain := run(changes | {"out": str(tmp_path / "plain")}), CPU)
    last = train(config := run(changes | {"eval.tasks": list(files.values()), "eval.task_items": 5}), CPU)
    assert curve(config.out) == curve(plain.out)
    assert [bool(logged_tasks(line)) for line in metrics(config.out)] == [False, True, False, True]
    tasks = evaluated(config.out, "--tasks", ",".join(files.values()), "--limit", 5)["tasks"]
    expected = {f"tasks/{t}/{key}": x for t, own in tasks.items() for key, x in own.items() if "stderr" not in key}
    assert tasks.keys() == KINDS.keys() and logged_tasks(last) == pytest.approx(expected, 1e-5)


def test_tasks_need_no_validation_text(run, corpus, tokenizer, files, tmp_path):
    data = write_shards(corpus, tokenizer, tmp_path / "whole", val=0).folder
    config = run({"data.path": str(data), "train.steps": 1, "train.precision": "bf16", "eval.tasks": [files["word"]]})
    last = train(config, CPU)
    shutil.rmtree(data)
    result = evaluated(config.out, "--tasks", files["word"])
    assert result["loss"] is None and result["tasks"]["word"]["perplexity"] == last["tasks/word/perplexity"]


def test_a_broken_task_stops_a_run_before_it_starts(run, tmp_path):
    with pytest.raises(UserError, match="could not be"):
        train(run({"eval.tasks": [write_task(tmp_path, "word", doc_to_text="{{absent}}")]}), CPU)
    assert not (tmp_path / "run").exists()


def test_a_task_that_fails_later_does_not_end_the_run(run, tmp_path):
    task = write_task(tmp_path, "word", doc_to_text="{{start if start.split() | length < 15 else absent}}")
    last = train(run({"eval.tasks": [task], "train.steps": 1}), CPU)
    assert "val_loss" in last and not logged_tasks(last)


def test_a_copy_that_does_not_fit_is_refused(run, files, monkeypatch):
    config = run({"eval.tasks": [files["word"]]})
    monkeypatch.setattr(during, "describe_device", lambda _: replace(DEVICE, memory_gib=1e-3))
    with open_run(config, CPU) as opened, pytest.raises(UserError, match="whole copy"):
        during.TaskScorer(config, CPU).check_room(replace(opened, world=replace(CPU, size=2)))


@pytest.mark.peer
def test_a_wrong_name_stops_a_run_before_it_starts(run):
    with pytest.raises(UserError, match="Did you mean hellaswag"):
        train(run({"eval.tasks": ["helaswag"]}), CPU)


def score_at_the_start(world, configs):
    scorer, results = during.TaskScorer(configs[0], world), []
    for config in configs:
        with open_run(config, world) as run:
            assert scorer.score(run, lambda: world.rank == world.size - 1) is None
            results.append(scorer.score(run, bool))
    return results


@pytest.mark.parametrize(
    "layouts",
    [
        ["tensor=2", "pipeline=2"],
        pytest.param(["replicate=1", "replicate=2", "expert=2", "context=2", "offload=true"], marks=pytest.mark.peer),
        pytest.param(["engine=zero1", "engine=zero2", "engine=zero3"], marks=pytest.mark.peer),
    ],
)
def test_ranks_score_as_one_process_does(run, files, tmp_path, layouts):
    changes = {"eval.tasks": list(files.values()), "data.seq_len": 64, "model.vocab_size": 304, "model.num_experts": 4}
    changes["model.tie_embeddings"] = True
    (expected,) = score_at_the_start(CPU, [run(changes)])
    configs = [run(changes | parallel(layout) | {"out": str(tmp_path / layout)}) for layout in layouts]
    assert "tasks/text/bits_per_byte" in expected
    for results in on_ranks(2, score_at_the_start, configs):
        assert results == [pytest.approx(expected, 1e-5)] * len(layouts)


@pytest.mark.gpu
def test_a_gpu_answers_as_a_cpu_does(trained, files):
    tasks = Tasks([files["text"]])
    cpu, gpu = (tasks.score(backend(llm.load(trained, "fp32", device)))["text"] for device in ("cpu", "cuda"))
    assert torch.cuda.max_memory_allocated() and gpu == pytest.approx(cpu, 1e-3)
