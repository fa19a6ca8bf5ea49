import os

import pytest
import torch
from hypothesis import settings

from llm.prep.bpe import sample, train_bpe
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus
from llm.prep.token_files import Vocabulary
from llm.train.loop import train
from tests.support import CPU, VOCAB, given, prose, write_jsonl

if "PYTEST_XDIST_WORKER" in os.environ:  # the cores are taken, and threads that spin would starve each other
    os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return Corpus.find([write_jsonl(tmp_path_factory.mktemp("corpus") / "text.jsonl", map(prose, range(200)))])


@pytest.fixture(scope="session")
def tokenizer(corpus):
    return train_bpe(sample(corpus, 10**6), VOCAB)


@pytest.fixture(scope="session")
def shards(corpus, tokenizer, tmp_path_factory):
    return write_shards(corpus, tokenizer, tmp_path_factory.mktemp("shards"), val=0.1)


@pytest.fixture
def make(tokenizer, tmp_path_factory):
    """Shards these inputs."""

    def make(*inputs, val=0.0, out=None, separator=None, workers=1, images=True, **options):
        vocabulary = Vocabulary(VOCAB, (tokenizer.bos_id, tokenizer.eos_id), options.pop("id_bytes", None))
        corpus = Corpus.find(inputs, separator=separator, vocabulary=vocabulary, images=images)
        return write_shards(corpus, tokenizer, out or tmp_path_factory.mktemp("out"), val, workers=workers, **options)

    return make


@pytest.fixture
def small_pieces(monkeypatch):
    """Small files are then divided, as large ones are."""
    for module in ("sources", "tasks", "token_files"):
        monkeypatch.setattr(f"llm.prep.{module}.PIECE_BYTES", 1000)
    monkeypatch.setattr("llm.prep.token_files.SCAN", 97)
    monkeypatch.setattr("llm.prep.shard.SHARD_TOKENS", 3000)


@pytest.fixture
def run(shards, tmp_path):
    """Builds a config for a run in this test's folder."""
    return lambda changes=None: given({"out": str(tmp_path / "run"), "data.path": str(shards.folder)} | (changes or {}))


@pytest.fixture(scope="session")
def trained(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    train(given({"out": str(out), "data.path": str(shards.folder), "train.steps": 60}), CPU)
    return out
