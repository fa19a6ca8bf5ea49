"""Files of every released format must open, whole, for ever. Never write the folders `format_*` again."""

import json
import shutil

import pytest

import llm
from llm.config.load import load_config
from llm.data.shards import ShardSet
from llm.train.loop import train
from tests.support import CPU, ROOT, metrics, prose, stored


def test_version_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format_1", tmp_path / "copy"))
    expected = json.loads((tmp_path / "copy" / "expected.json").read_text())

    shards = ShardSet(tmp_path / "copy" / "shards")
    assert sorted(stored(shards, "train") + stored(shards, "val")) == sorted(prose(i, 30) for i in range(12))
    assert shards.tokenizer.encode_prompt("Document 3.\nThe river keeps") == expected["ids"]

    logits = llm.load("run", "fp32", "cpu").logits([expected["ids"]])
    assert logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-5)

    train(load_config("run/config.yaml", ["checkpoint.mirror=mirror"]), CPU)
    train(load_config("run/config.yaml", ["train.stop_at_step=null", "out=fetched"]), CPU)
    train(load_config("run/config.yaml", ["train.stop_at_step=null", "checkpoint.mirror=null"]), CPU)
    for out in ("run", "fetched"):
        assert [line["loss"] for line in metrics(out)[6:]] == pytest.approx(expected["next_losses"], rel=1e-5)


def test_version_2_with_images(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "tests" / "format_2", tmp_path / "copy"))
    shards = ShardSet(folder / "shards")
    assert sorted(stored(shards, "train") + stored(shards, "val")) == sorted(prose(i, 10) for i in range(12))
    assert sum(len(list(split.images(0, split.num_tokens))) for split in shards.splits.values()) == 12

    train(load_config("run/config.yaml", ["train.stop_at_step=null"]), CPU)
    expected = json.loads((folder / "expected.json").read_text())["next_losses"]
    assert [line["loss"] for line in metrics("run")[3:]] == pytest.approx(expected, rel=1e-5)
