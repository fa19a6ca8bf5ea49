"""The manual's commands, page by page and in their order, at a size that takes seconds."""

import gzip
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir

import numpy as np
import pytest
import typer

import llm
from llm.cli.app import app
from llm.train.init_from import load_run
from tests.support import ROOT, prose, write_jsonl

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TOY = "model.dim=32 model.num_layers=1 data.seq_len=32 train.batch_size=4 train.compile=false eval.tokens=256"
# What stands in for a cluster, the Hub and a real budget.
STAND_INS = {
    r"^(\./run|srun .*?|docker run .*? -m|torchrun .*? -m) llm ": "llm ",
    r"^launch/torchrun.sh ": "llm train ",
    r"HuggingFaceTB/SmolLM2-135M": "exported",
    r"/usr/share/datasets/fashion-mnist": "idx",
    r"s3://bucket/run": "mirror",
    r"--vocab-size 32768": "--vocab-size 300",
    r"--gpus 8 --hours \d+ --data": "--gpus 1 --hours 1 --data",
    r"step-010000 train.steps=12000": "step-000002 train.steps=6",
    r"train\.tokens=\d+[MB]": "train.tokens=512",
    r"train\.minutes=1": "train.steps=2",
    r"^(llm train (tiny|small) out.*)": rf"\1 {TOY}",
    r"^(llm (train|check) day.yaml)": r"\1 train.stop_at_step=2",
    r"init_from=exported (.*)": r"init_from=exported \1 train.batch_size=4",
}
# These need minutes, several ranks or a data set, so only their options and settings are checked.
UNRUN = re.compile(
    r"llm (quickstart|sweep|fit) |--law|--format onnx|parallel\.(expert|engine)|--gpus 2048|hellaswag|quickstart$"
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        line = shlex.join(shlex.split(line, comments=True))
        for pattern, stand_in in STAND_INS.items():
            line = re.sub(pattern, stand_in, line)
        if line.startswith(("llm ", "python data_prep/")):
            yield line


def run(line):
    program, *words = shlex.split(line)
    if program == "python":
        subprocess.run([sys.executable, ROOT / words[0], *words[1:]], check=True)
    else:
        assert not app(words, standalone_mode=False), line


def parse(line):
    _, verb, *words = shlex.split(line)
    given = typer.main.get_command(app).commands[verb].make_context(verb, words).params
    if given.get("config"):
        load_run(given["config"], list(given["overrides"] or []), {"out": "-", "data.path": "-"})


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """What the pages take for granted."""
    with chdir(folder := tmp_path_factory.mktemp("workplace")):
        for name in ("corpus", "text", "idx"):
            (folder / name).mkdir()
        for name in ("corpus", "text"):
            write_jsonl(folder / name / "text.jsonl", map(prose, range(300)))
        for prefix in ("train", "t10k"):
            pixels = np.random.default_rng(0).bytes(200 * 28 * 28)
            (folder / f"idx/{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
            (folder / f"idx/{prefix}-labels-idx1-ubyte.gz").write_bytes(
                gzip.compress(bytes([*[0] * 8, *range(10)]) + bytes(190))
            )
        settings = dict(setting.split("=") for setting in f"{TOY} train.steps=4 out=runs/run data.path=shards".split())
        (folder / "run.yaml").write_text(json.dumps(settings))
        run("llm tokenizer corpus --vocab-size 300 --out tokenizer")
        run("llm shard corpus --tokenizer tokenizer --out shards --val-fraction 0.1")
        run("llm train run.yaml out=runs/demo")
        run("llm train run.yaml out=runs/long train.steps=100 train.stop_at_step=2")
        run("llm export runs/demo --out exported")
        for source, copy in (("shards", "other-shards"), *(("runs/demo", f"runs/{n}") for n in ("a", "b", "tiny"))):
            shutil.copytree(source, copy)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.stem)
def test_the_commands_work(page, workplace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workplace, tmp_path / "here"))
    for line in commands(page):
        if UNRUN.search(line):
            parse(line)
            continue
        made = [tmp_path / "here" / name for name in re.findall(r"(?:--out |--write | out=)(\S+)", line)]
        for path in made:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        run(line)
        assert all(path.is_file() if path.suffix else path.is_dir() for path in made), line
    for code in blocks(page, "python"):
        if "llm.load" in code:
            exec(code, {"llm": llm})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_scripts_exist(page):
    text = page.read_text("utf-8")
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    for module in re.findall(r"python -m ([\w.]+)", text):
        assert ROOT.joinpath(*module.split(".")).with_suffix(".py").is_file(), module
