import pytest
import torch
from hypothesis import settings

from llm.prep.bpe import sample, train_bpe
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus
from llm.train.loop import train
from tests.support import CPU, VOCAB, given, prose, write_jsonl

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
def run(shards, tmp_path):
    """Builds a config for a run in this test's folder."""
    return lambda changes=None: given({"out": str(tmp_path / "run"), "data.path": str(shards.folder)} | (changes or {}))


@pytest.fixture(scope="session")
def trained(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    train(given({"out": str(out), "data.path": str(shards.folder), "train.steps": 60}), CPU)
    return out
