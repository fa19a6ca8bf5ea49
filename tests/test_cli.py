"""The commands, as users run them."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from llm.prep.sources import Corpus
from tests.support import ROOT, SETTINGS, metrics, prose, run_llm


def succeed(*args, **options):
    done = run_llm(*args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_text_to_export_one_command_at_a_time(corpus, tmp_path):
    def llm(line):
        return succeed(*line.replace("TEXT", str(corpus.sources[0])).split(), cwd=tmp_path)

    assert llm("tokenizer TEXT --vocab-size 0.3k --out tok")["vocab_size"] == 300
    assert llm("shard TEXT --tokenizer tok --out shards --val-fraction 0.1 --workers 1")["documents"] == 200
    lines = run_llm("inspect", "shards", "--verify", "--documents", cwd=tmp_path).stdout.splitlines()
    assert sorted(json.loads(line)["text"] for line in lines) == sorted(map(prose, range(200)))
    plan = llm("plan --gpu h100 --hours 1 --data shards --write plan.yaml")
    assert llm("plan plan.yaml --gpu h100")["tokens"] == plan["tokens"]
    assert llm("train plan.yaml train.stop_at_step=2")["step"] == 2
    described = llm("inspect runs/plan --verify")
    assert (described["step"], described["engine"], described["params_per_rank"]) == (2, "fsdp", plan["total_params"])
    assert len(llm("generate runs/plan Once --max-tokens 5 --temperature 0")["token_ids"]) == 5
    assert llm("export runs/plan --out hf --dtype bf16")["step"] == 2
    assert (tmp_path / "hf" / "model.safetensors").is_file()


def test_torchrun_trains_an_moe_in_bf16_with_recomputation(shards, tmp_path):
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(SETTINGS | {"out": "run", "data.path": str(shards.folder)}))
    last = succeed("train", "a.yaml", "train.precision=bf16", "train.recompute=full", ranks=2, cwd=tmp_path)
    assert [line["step"] for line in metrics(tmp_path / "run")] == list(range(1, 13))
    assert last["val_loss"] < 0.8 * metrics(tmp_path / "run")[0]["loss"]
    described = succeed("inspect", tmp_path / "run")
    assert described["mesh"]["shard"] == 2
    assert described["params_per_rank"] == pytest.approx(described["total_params"] / 2, rel=0.01)
    failed = run_llm("train", "a.yaml", "train.batch_size=7", "out=other", ranks=2, cwd=tmp_path)
    assert failed.returncode and failed.stderr.count("cannot be shared equally") == 1


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_quickstart_learns_resumes_and_keeps_to_its_input(corpus, tmp_path, gpu):
    command = ["quickstart", corpus.sources[0], "--out", tmp_path, "--minutes", 0.5]
    first, second = succeed(*command, gpu=gpu), succeed(*command, gpu=gpu)
    assert first["val_loss"] < 0.6 * metrics(tmp_path)[0]["loss"]
    assert (second["step"], second["samples"]) == (first["step"], first["samples"])
    assert "other input" in run_llm("quickstart", ROOT / "LICENSE", "--out", tmp_path).stderr


def test_the_standard_library_is_a_readable_corpus():
    from llm.train.quickstart import standard_library

    corpus: Corpus = standard_library()
    assert "argparse.py" in {source.file.path.name for source in corpus.sources}
    assert sum(len(block) for piece in corpus.pieces() for document in piece.read() for block in document) > 5_000_000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train tiny out=run data.path=nowhere", "nowhere does not exist"),
        ("train tiny out=run data.path=SHARDS model.dimm=3", "Did you mean model.dim?"),
        ("train tiny out=run data.path=SHARDS model.num_kv_heads=3", "does not divide"),
        ("train llama4-scout out=run data.path=SHARDS", "GiB"),
        ("quickstart --text-field body", "--text-field is for records"),
        ("train nothing.yaml", "neither a config file nor a preset"),
        ("tokenizer nothing.txt --vocab-size 300 --out tok", "nothing.txt: no such file"),
        ("tokenizer TEXT --vocab-size 50000 --out tok", "yields only"),
        ("tokenizer TEXT --vocab-size 300 --out SHARDS", "already exists"),
        ("shard TEXT --tokenizer tok --out s", "neither a folder nor a Hub name"),
        ("shard TEXT --tokenizer SHARDS/tokenizer --out s --val-fraction 1", "below 1"),
        ("shard TEXT --val SHARDS/manifest.json TEXT --tokenizer tok --out s", "would be trained on"),
        ("plan --gpu h1000 --hours 1", "Choose from"),
        ("plan --gpu h100", "exactly one of"),
        ("plan --gpu t4 --dollars 5", "--price"),
        ("generate SHARDS", "format is not llm-checkpoint"),
        ("export nowhere --out hf", "nowhere does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(corpus, shards, tmp_path, line, message):
    words = line.replace("SHARDS", str(shards.folder)).replace("TEXT", str(corpus.sources[0])).split()
    done = run_llm(*words, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("line", ["--help", "plan --gpu h100 --gpus 8 --hours 24", "inspect TRAINED"])
def test_light_commands_do_not_load_torch(trained, line):
    command = [sys.executable, "-X", "importtime", "-m", "llm", *line.replace("TRAINED", str(trained)).split()]
    done = subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert "typer" in done.stderr and "torch" not in done.stderr
