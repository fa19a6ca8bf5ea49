import logging

import numpy as np
import pytest
from hypothesis import given as given_any
from hypothesis import strategies as st

from llm.data.batches import Loader
from llm.data.mixture import Mixture
from llm.errors import UserError
from llm.prep.bpe import train_bpe
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus
from llm.train.loop import train
from tests.support import CPU, VOCAB, curve, given, metrics, prose, resolved, write_jsonl


@pytest.fixture(scope="module")
def folders(shards, tokenizer, tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for name, count in (("loud", 40), ("tiny", 2)):
        corpus = Corpus.find([write_jsonl(root / f"{name}.jsonl", [prose(i).upper() for i in range(count)])])
        write_shards(corpus, tokenizer, root / name, 0.2 if name == "loud" else 0.0)
    return [str(shards.folder), str(root / "loud"), str(root / "tiny")]


def mixed(folders, weights, stages=()):
    sources = [{"path": path, "weight": weight} for path, weight in zip(folders, weights, strict=False)]
    return {"data.path": None, "data.sources": sources, "data.stages": list(stages)}


def test_counts_stay_within_one_of_the_weights(folders):
    data = Mixture(given(mixed(folders, [0.7, 0.299, 0.001])).data)
    sources, _ = data.draw(np.arange(10_000), 10)
    counts = (sources[:, None] == np.arange(3)).cumsum(0)
    assert np.abs(counts - np.arange(1, 10_001)[:, None] * np.array(data.weights)).max() <= 1
    assert data.passes(1000, 10, 37)["tiny"] == 10 / ((data.sources[2].train.num_tokens - 1) // 37)


def test_the_order_of_a_mixture_never_changes(folders):
    data = Mixture(given(mixed(folders, [0.2, 0.5, 0.3])).data)
    assert data.draw(np.arange(10), 1)[0].tolist() == [1, 2, 1, 0, 1, 2, 1, 0, 1, 2]
    assert np.stack(data.draw(np.array([10**13 + 3]), 1)).tolist() == [[0], [2 * 10**12]]


@given_any(st.lists(st.lists(st.sampled_from([0, 0.001, 1 / 3, 1, 7]), min_size=3, max_size=3).filter(any), min_size=1))
def test_each_source_is_read_in_its_own_order_through_all_stages(folders, weights):
    stages = [{"from_step": 1 + 4 * number, "weights": own} for number, own in enumerate(weights)][1:]
    sources, ranks = Mixture(given(mixed(folders, weights[0], stages)).data).draw(np.arange(24 * len(weights)), 6)
    for number in range(3):
        assert ranks[sources == number].tolist() == list(range((sources == number).sum()))
    for own, drawn in zip(weights, sources.reshape(-1, 24), strict=True):
        assert np.bincount(drawn, minlength=3) == pytest.approx(24 * np.array(own) / sum(own), abs=1)


def test_a_mixed_batch_does_not_depend_on_the_ranks(folders):
    config = resolved(mixed(folders, [1, 1, 1]))
    one, *three = (Loader(config, Mixture(config.data), *at).train_step(900) for at in ((0, 1), (0, 3), (1, 3), (2, 3)))
    assert np.array_equal(one[0].tokens_BT, np.concatenate([batch.tokens_BT for [batch] in three]))


def test_a_run_reports_each_source_and_takes_new_weights_only_for_its_future(folders, tmp_path, caplog):
    def run(name, stages=(), weights=(3, 1, 0), stop=None):
        return train(
            given(mixed(folders, weights, stages) | {"out": str(tmp_path / name), "train.stop_at_step": stop}), CPU
        )

    stage = {"from_step": 7, "weights": [0, 1, 1]}
    with caplog.at_level(logging.INFO, "llm"):
        last = run("whole", [stage])
    assert "passes over loud" in caplog.text and "passes over tiny" in caplog.text
    first, loud = (loss for key, loss in last.items() if key.startswith("val_loss/"))
    assert last["val_loss"] == pytest.approx(0.75 * first + 0.25 * loud) and last == metrics(tmp_path / "whole")[-1]
    run("parted", stop=6)
    for change in ({"weights": (1, 1, 0)}, {"stages": [stage | {"from_step": 6}]}):
        with pytest.raises(UserError, match="from_step after 6"):
            run("parted", **change)
    run("parted", [stage])
    assert curve(tmp_path / "parted") == curve(tmp_path / "whole")


def test_mistakes_in_a_mixture_are_named(folders, corpus, tmp_path):
    other = write_shards(corpus, train_bpe([prose(i).upper() for i in range(20)], VOCAB), tmp_path / "other")
    for settings, message in (
        (mixed(folders, [1]) | {"data.path": "x"}, "Keep one"),
        (mixed(folders, [0, 0]), "not all zero"),
        (mixed(folders, [1, -1]), r"data\.sources\.1\.weight"),
        (mixed(folders, [1, 1], [{"from_step": 5, "weights": [1]}]), "one for each"),
        (mixed([folders[0], str(other.folder)], [1, 1]), other.tokenizer.fingerprint),
    ):
        with pytest.raises(UserError, match=message):
            Mixture(given(settings).data)
