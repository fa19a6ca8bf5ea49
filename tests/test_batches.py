import resource

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.data.batches import IGNORE, Loader
from llm.data.mixture import Mixture
from llm.data.order import window_at
from tests.support import resolved, sparse_shards


@given(st.integers(1, 3000), st.integers(0, 2**70), st.integers(0, 10**9))
def test_every_pass_visits_every_window_once(count, seed, index):
    assert sorted(window_at(np.arange(index * count, (index + 1) * count), count, seed)) == list(range(count))


def test_passes_and_seeds_are_shuffled_apart():
    first, second = window_at(np.arange(4000), 2000, 0).reshape(2, -1)
    for other in (np.arange(2000), second, window_at(np.arange(2000), 2000, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.1
    assert set(first[:100] // 200) == set(range(10))


def test_the_order_never_changes():
    assert window_at(np.arange(12), 10, 0).tolist() == [9, 5, 8, 0, 2, 6, 3, 7, 4, 1, 9, 2]
    assert window_at(np.array([0, 1, 10**13]), 10**12, 7).tolist() == [130246875266, 207573426245, 733829031918]


def global_batch(shards, step, num_ranks=1, micro=6):
    config = resolved({"train.micro_batch_size": micro, "data.mask_documents": True, "data.path": str(shards.folder)})
    parts = [
        b for rank in range(num_ranks) for b in Loader(config, Mixture(config.data), rank, num_ranks).train_step(step)
    ]
    return np.stack([np.concatenate(arrays) for arrays in list(zip(*parts, strict=True))[:3]])


@pytest.mark.parametrize(("num_ranks", "micro"), [(1, 4), (2, 2), (3, 1), (3, 6)])
def test_the_global_batch_does_not_depend_on_the_layout(shards, num_ranks, micro):
    for step in (1, 2, 10**6):
        assert np.array_equal(global_batch(shards, step, num_ranks, micro), global_batch(shards, step))


def test_a_pass_over_three_ranks_reads_each_window_once(shards):
    count = (shards.train.num_tokens - 1) // 37
    tokens, targets, _ = np.concatenate([global_batch(shards, step + 1, 3) for step in range(count // 6 + 1)], axis=1)
    stream = shards.train.tokens(0, count * 37 + 1)
    expected = np.hstack([stream[:-1].reshape(-1, 37), stream[1:].reshape(-1, 37)])
    assert sorted(np.hstack([tokens, targets])[:count].tolist()) == sorted(expected.tolist())


def test_positions_restart_at_each_document(shards):
    tokens, _, positions = np.concatenate([global_batch(shards, step) for step in range(1, 20)], axis=1)
    opens = (tokens == shards.tokenizer.bos_id)[:, 1:]
    assert opens.any() and not positions[:, 0].any()
    assert np.array_equal(positions[:, 1:], np.where(opens, 0, positions[:, :-1] + 1))


@pytest.mark.parametrize("num_ranks", [1, 2, 3])
def test_validation_covers_each_target_once_in_equal_turns(shards, num_ranks):
    config = resolved({"eval.tokens": 10**6, "data.path": str(shards.folder)})
    ranks = [
        list(Loader(config, Mixture(config.data), rank, num_ranks).validation(shards.val)) for rank in range(num_ranks)
    ]
    targets = np.concatenate([batch.targets_BT for turn in zip(*ranks, strict=True) for batch in turn])
    assert np.array_equal(targets[targets != IGNORE], shards.val.tokens(1, shards.val.num_tokens))


def test_a_trillion_tokens_are_read_with_few_open_files(shards, tmp_path):
    folder, limits = sparse_shards(shards.folder, tmp_path, 10**12), resource.getrlimit(resource.RLIMIT_NOFILE)
    config = resolved({"data.path": str(folder), "train.batch_size": 2048, "train.micro_batch_size": 2048})
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        [batch] = Loader(config, data := Mixture(config.data)).train_step(10**7)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert data.supply >= 10**12 and batch.tokens_BT.shape == (2048, 37)
