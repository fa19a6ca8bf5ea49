"""Sharding as a job: on several workers and machines, killed, failed and continued."""

import errno
import fcntl
import gzip
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llm.data.shards import ShardSet
from llm.errors import UserError
from llm.prep import shard, tasks
from tests.support import ROOT, prose, stored, write_jsonl

TEXTS = [prose(i % 50) for i in range(60)]
OPTIONS = {"val": 0.2, "dedup": True}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def in_process(function):
    (process := multiprocessing.get_context("fork").Process(target=function)).start()
    return process


@pytest.fixture
def text(tmp_path, small_pieces):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


def test_workers_and_machines_give_the_same_bytes(make, text, tmp_path):
    alone, out = make(text, **OPTIONS), tmp_path / "out"
    assert sorted(stored(alone, "train") + stored(alone, "val")) == sorted(set(TEXTS))
    assert contents(make(text, workers=3, **OPTIONS).folder) == contents(alone.folder)
    ranks = [in_process(lambda n=n: make(text, out=out, together=True, workers=n, **OPTIONS)) for n in (1, 2, 1)]
    assert [rank.join(60) or rank.exitcode for rank in ranks] == [0, 0, 0]
    make(text, out=out, together=True, **OPTIONS)  # one that starts late
    assert contents(out) == contents(alone.folder)
    for options in (OPTIONS, {"together": True}):
        with pytest.raises(UserError, match="already exists"):
            make(text, out=out, **options)


@pytest.mark.parametrize("call", [1, 20, 45, 70, -3, -2, -1])
def test_a_job_that_is_killed_at_any_write_is_refused_and_continued(make, text, tmp_path, monkeypatch, call):
    calls, fsync, out = [], os.fsync, tmp_path / "out"
    monkeypatch.setattr(os, "fsync", calls.append)
    clean = make(text, **OPTIONS)
    left = [call % len(calls)]

    def dying(descriptor):
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(os, "fsync", dying)
    (job := in_process(lambda: make(text, out=out, **OPTIONS))).join()
    monkeypatch.setattr(os, "fsync", fsync)
    assert job.exitcode == -signal.SIGKILL
    if call != -1:
        with pytest.raises(UserError, match="unfinished"):
            ShardSet(out)
    assert contents(make(text, out=out, **OPTIONS).folder) == contents(clean.folder)


def test_a_disk_without_locks_is_named(make, text, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    with pytest.raises(UserError, match=r"cannot be locked \(Function not implemented\)"):
        make(text, together=True)


def test_finished_work_outlives_a_broken_record(make, text, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "PART_CHARS", 2000)
    bad, out, encoded, encode = tmp_path / "b.jsonl.gz", tmp_path / "out", [], shard.BulkEncoder.__call__
    bad.write_bytes(gzip.compress(text.read_bytes() + b"broken\n"))
    with pytest.raises(UserError, match=r"b\.jsonl\.gz, line 61"):
        make(text, bad, out=out)
    with pytest.raises(UserError, match="unfinished"):
        ShardSet(out)
    monkeypatch.setattr(shard.BulkEncoder, "__call__", lambda *args: encoded.extend(args[1]) or encode(*args))
    assert stored(make(text, bad, out=out, skip_bad=True), "train") == TEXTS * 2
    assert len(encoded) <= 64


@pytest.mark.parametrize("recipe", ["fineweb_edu", "tinystories", "dolma"])
def test_the_recipes_take_their_corpus_layout(tmp_path, recipe):
    texts, source = TEXTS[:50], tmp_path / "source"
    for folder in ("documents/web", "attributes/web") if recipe == "dolma" else ("sample",):
        (source / folder).mkdir(parents=True)
    if recipe == "fineweb_edu":
        pq.write_table(pa.table({"text": TEXTS, "id": range(60)}), source / "sample" / "000_00000.parquet")
    elif recipe == "tinystories":
        for name, own in (("train", texts[5:]), ("valid", texts[:5])):
            (source / f"TinyStoriesV2-GPT4-{name}.txt").write_text("".join(f"{t}\n<|endoftext|>\n" for t in own))
    else:
        for folder, field in (("documents", "text"), ("attributes", "attributes")):
            lines = "".join(json.dumps({"id": "x", field: text}) + "\n" for text in texts)
            (source / folder / "web" / "0.json.gz").write_bytes(gzip.compress(lines.encode()))
    env = os.environ | {"VOCAB_SIZE": "300", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run([ROOT / "data_prep" / f"{recipe}.sh", tmp_path / "out", source], env=env, check=True)
    shards = ShardSet(tmp_path / "out" / "shards")
    assert shards.val.num_documents and sorted("".join(stored(shards, "train") + stored(shards, "val"))) == sorted(
        "".join(texts)
    )
