import pytest
import torch

import llm
from llm.errors import UserError
from llm.infer import decode
from llm.infer.language_model import LanguageModel
from llm.infer.sampling import Sampling
from tests.support import VOCAB, random_model

GREEDY = {"max_tokens": 25, "temperature": 0}


@pytest.fixture
def lm(tokenizer):
    return LanguageModel(random_model(), tokenizer)


def test_greedy_decoding_equals_repeated_whole_passes(lm, monkeypatch):
    monkeypatch.setattr(decode, "PREFILL_TOKENS", 3)
    ids = lm.tokenizer.encode_prompt("the river keeps its own")
    new = list(lm.stream_ids("the river keeps its own", **GREEDY))
    assert len(new) == 25
    assert lm.logits([ids + new])[0, len(ids) - 1 : -1].argmax(-1).tolist() == new


def test_a_prompts_text_does_not_depend_on_its_batch_mates(lm):
    prompts = ["", "the river", "Small boats drift past stones, 世界, while the river keeps counsel"]
    assert lm.generate(prompts, **GREEDY) == [lm.generate(prompt, **GREEDY) for prompt in prompts]
    assert lm.generate([]) == [] and lm.generate("a", max_tokens=0) == ""


def test_a_seed_repeats_and_a_stream_is_the_same_text(lm):
    text = lm.generate("a", max_tokens=30, seed=1)
    assert text == "".join(lm.stream("a", max_tokens=30, seed=1)) != lm.generate("a", max_tokens=30, seed=2)


def test_generation_ends_at_eos(lm):
    ids = list(lm.stream_ids("a", **GREEDY))
    lm.tokenizer.eos_id, original = ids[5], lm.tokenizer.eos_id
    try:
        assert list(lm.stream_ids("a", **GREEDY)) == ids[: ids.index(ids[5])]
    finally:
        lm.tokenizer.eos_id = original


def test_rows_past_the_tokenizer_are_never_chosen(tokenizer):
    model = random_model({"model.vocab_size": 384})
    model.head.weight.data[VOCAB:] *= 100
    for options in ({"temperature": 0}, {"top_k": 5, "seed": 0}, {"top_p": 0.5, "seed": 0}):
        assert max(LanguageModel(model, tokenizer).stream_ids("a", max_tokens=20, **options)) < VOCAB


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"top_k": 99, "top_p": 0.8}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 1e-60}, [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(options, weights):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, -1)
    ids = Sampling(**{"temperature": 1} | options).choose(logits, torch.Generator().manual_seed(0))
    assert (ids.bincount(minlength=4) / 20_000).tolist() == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.012
    )


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"top_p": 2}, {"max_tokens": -1}])
def test_values_out_of_range_are_refused(lm, options):
    with pytest.raises(UserError, match="must be"):
        lm.generate("a", **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_trained_model_loads_in_both_types(trained, device):
    exact, rounded = (llm.load(trained, dtype, device) for dtype in ("fp32", "bf16"))
    ids = [exact.tokenizer.encode_prompt("Document 7.\nThe river")]
    assert (exact.logits(ids) - rounded.logits(ids)).abs().mean() < 0.05
    assert "river" in rounded.generate("Document 7.\n", max_tokens=150, seed=0).lower()
