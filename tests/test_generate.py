import io
import json
import sys
from dataclasses import replace

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import llm
from llm.cli import generate
from llm.data.tokenizer import TextStream, Tokenizer
from llm.errors import UserError
from llm.infer import language_model, session
from llm.infer.frozen import FrozenDecoder
from llm.infer.language_model import LanguageModel, _Text
from llm.infer.sampling import Sampling
from llm.infer.session import Compiler, Session
from llm.interop.hf import export_hf
from llm.interop.stored import open_model
from llm.kernels.matrices import Blocked, Int4, Int8, Matrix
from llm.model import cache
from tests.support import VOCAB, random_batch, random_model, streamed

GREEDY = {"max_tokens": 25, "temperature": 0}
PROMPTS = ["", "the river", "Small boats drift past stones, 世界, while the river keeps counsel"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SMOL = "HuggingFaceTB/SmolLM2-135M"


def frozen(model, kind=Matrix, like=None):
    like = torch.empty(0) if like is None else like
    return FrozenDecoder(model.config, lambda name, out: out.copy_(model.get_parameter(name).data), like, kind)


def some_ids(rows=1, length=37):
    return torch.from_numpy(random_batch(rows, length).tokens_BT)


@pytest.fixture
def lm(tokenizer):
    return LanguageModel(frozen(random_model()), tokenizer)


@pytest.mark.parametrize("kind", [None, Matrix, Blocked])
@pytest.mark.parametrize("changes", [{}, {"model.top_k": 1, "model.tie_embeddings": True, "model.qk_norm": False}])
@torch.inference_mode()
def test_cached_logits_equal_one_uncached_pass_across_chunks(kind, changes, monkeypatch):
    if kind is Blocked and not Blocked.serves(torch.device("cpu"), torch.float32):
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(cache, "MIN_ROOM", 4)
    monkeypatch.setattr(session, "PREFILL_TOKENS", 3)
    model, ids = random_model(changes), some_ids()[0]
    expected, rows = model.logits(ids[None])[0], Session(frozen(model, kind) if kind else model, 1)
    for part in ids.split([5, 3, *[1] * 20, 9]):
        logits = rows.feed(0, part) if len(part) > 1 else rows.step(part.tolist())[0]
        assert_close(logits, expected[rows.lengths[0] - 1], **CLOSE)
    assert [layer.keys_BGSC.shape[2] for layer in rows.cache.layers.values()] == [8, 8, 8, 64]


def assert_rows_follow(rows, ids, expected, **tolerance):
    first = [rows.feed(row, ids[row, :length]) for row, length in enumerate((1, 7, 19)[: len(ids)])]
    for step in range(18):
        logits = rows.step(ids[range(len(ids)), rows.lengths].tolist()) if step else torch.stack(first)
        assert_close(logits.to(expected), expected[range(len(ids)), [n - 1 for n in rows.lengths]], **tolerance)


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_rows_of_unequal_length_have_the_logits_that_they_have_alone(device, monkeypatch):
    monkeypatch.setattr(cache, "MIN_ROOM", 4)
    model, ids = random_model(), some_ids(3)
    rows = Session(frozen(model, like=torch.empty(0, device=device)), 3)
    assert_rows_follow(rows, ids, model.logits(ids), **CLOSE)


@torch.inference_mode()
def test_the_step_for_a_compiler_is_the_same_step(monkeypatch):
    """It has fixed shapes and gathers its experts. Meta tensors cannot be read, so they show that it never waits."""
    monkeypatch.setattr(cache, "MIN_ROOM", 4)
    monkeypatch.setattr(session, "_compiled", lambda function: function)
    model, ids = random_model(), some_ids(3)
    expected, fixed, meta = model.logits(ids), frozen(model), frozen(model, like=torch.empty(0, device="meta"))
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert_rows_follow(Session(fixed, 3, Compiler(fixed, 5)), ids, expected, **CLOSE)
    assert Session(meta, 3, Compiler(meta, 0)).step([1, 2, 3]).shape == (3, VOCAB)


@torch.inference_mode()
def test_a_step_through_trainings_experts_is_never_captured():
    """Tasks generate with them during a run, and a CUDA graph cannot hold their wait for the host."""
    rows = Session(model := random_model(), 1, Compiler(model, 0))
    rows.step([1])
    assert not rows.cache.static


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.peer), DEVICES[1]])
@pytest.mark.parametrize("kind", [Matrix, Int8, Int4])
@torch.inference_mode()
def test_the_compiled_step_follows_the_plain_one(device, kind, monkeypatch):
    monkeypatch.setattr(cache, "MIN_ROOM", 4)
    torch.compiler.reset()
    changes = {"model.num_layers": 2, "model.nope_every": 2, "model.top_k": 5}  # no choice of expert can flip
    model, ids = frozen(random_model(changes), kind, torch.empty(0, device=device)), some_ids()
    expected = model.logits(ids.to(device))
    tolerance = {"rtol": 0, "atol": 0.1} if kind is Int4 else CLOSE  # its kernel rounds to BF16
    assert_rows_follow(Session(model, 1, Compiler(model, 3)), ids, expected, **tolerance)


@torch.inference_mode()
def test_embeddings_can_stand_in_for_a_prompt(lm):
    ids = some_ids()[0]
    assert_close(Session(lm.model, 1).feed(0, 0 * ids, lm.model.embedding(ids)), lm.logits(ids[None])[0, -1], **CLOSE)


@torch.inference_mode()
def test_a_step_reads_only_the_chosen_experts(lm):
    layer, x = lm.model.layers["1"].ffn, torch.ones(1, 1, 48)
    expected, others = layer(x)[0], (layer.router.weight @ x[0, 0]).topk(3, largest=False).indices
    layer.experts.gate_up.packed[others] = layer.experts.down.packed[others] = torch.nan
    assert_close(layer(x)[0], expected)


def test_greedy_decoding_equals_repeated_whole_passes(lm):
    ids, new = lm.encode("the river keeps its own"), list(lm.stream_ids("the river keeps its own", **GREEDY))
    assert len(new) == 25
    assert lm.logits([ids + new])[0, len(ids) - 1 : -1].argmax(-1).tolist() == new


@pytest.mark.parametrize("beams", [1, 3])
def test_a_prompts_text_does_not_depend_on_its_batch_mates(lm, beams):
    options = GREEDY | {"beams": beams, "stop": "e"}
    assert lm.generate(PROMPTS, **options) == [lm.generate(prompt, **options) for prompt in PROMPTS]
    assert lm.generate([]) == [] and lm.generate("a", max_tokens=0, beams=beams) == ""


def assert_tokens_equal_transformers(lm, name, prompts, beams, max_tokens):
    """Theirs come from each prompt alone, because padding moves Llama 4's positions there."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    options, theirs = {"max_tokens": max_tokens, "temperature": 0, "beams": beams}, []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        out = model.generate(
            **inputs, max_new_tokens=max_tokens, do_sample=False, num_beams=beams, eos_token_id=lm.stop_ids
        )
        theirs.append([index for index in out[0, inputs.input_ids.shape[1] :].tolist() if index not in lm.stop_ids])
    assert [list(lm.stream_ids(prompt, **options)) for prompt in prompts] == theirs
    tokens = [token for token in lm.tokens(prompts, **options) if token.id is not None]
    assert [[token.id for token in tokens if token.prompt == row] for row in range(len(prompts))] == theirs
    return theirs


@pytest.mark.parametrize("beams", [1, 4])
def test_an_export_gives_the_same_tokens_in_transformers(trained, tmp_path, beams):
    export_hf(open_model(trained), tmp_path / "hf", torch.float32)
    lm, prompts = llm.load(tmp_path / "hf", device="cpu"), ["Document", "the river keeps", "Document 7.\nSmall boats"]
    full = assert_tokens_equal_transformers(lm, tmp_path / "hf", prompts, beams, 12)
    lm.stop_ids = [full[0][5], full[1][3]]  # so that beams end at different lengths
    assert assert_tokens_equal_transformers(lm, tmp_path / "hf", prompts, beams, 12) != full


@pytest.mark.peer
@pytest.mark.parametrize("beams", [1, 4])
def test_smollm2_gives_the_same_tokens_in_transformers(beams):
    prompts = ["Once", "def fibonacci(n):\n", "The steam engine changed how goods were made, and within a century"]
    assert_tokens_equal_transformers(llm.load(SMOL, "fp32", "cpu"), SMOL, prompts, beams, 24)


def test_a_seed_repeats_and_a_stream_is_the_same_text(lm):
    text = lm.generate("a", max_tokens=30, seed=1)
    assert text == "".join(lm.stream("a", max_tokens=30, seed=1)) != lm.generate("a", max_tokens=30, seed=2)
    assert lm.generate("a", max_tokens=30) != lm.generate("a", max_tokens=30)


def test_generation_ends_at_eos(lm):
    ids = list(lm.stream_ids("a", **GREEDY))
    lm.stop_ids = [ids[5]]
    assert list(lm.stream_ids("a", **GREEDY | {"max_tokens": 10**12})) == ids[: ids.index(ids[5])]


@given(st.text("the riv世", max_size=30), st.lists(st.text("the riv世", min_size=1, max_size=3), max_size=3))
def test_text_ends_before_the_first_stop_string(tokenizer, text, stops):
    cut, out, seen = _Text(TextStream(tokenizer), stops), "", []
    for index in [*tokenizer.encode(text), None]:
        if not cut.stopped:
            out, seen = out + cut.add(index), seen if index is None else [*seen, index]
    found = [at for stop in stops if (at := tokenizer.decode(seen).find(stop)) >= 0]
    assert out == text[: min(found, default=len(text))]
    assert cut.stopped == any(stop in text for stop in stops)


def test_a_stop_string_ends_the_decoding(lm):
    text = lm.generate("a", **GREEDY)
    assert lm.generate("a", stop=text[6:9], temperature=0, max_tokens=10**12) == text[: text.index(text[6:9])]


def test_a_sentencepiece_stream_keeps_its_spaces_and_whole_characters():
    pieces = ["</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend, steps = (
        tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True)),
        tokenizers.decoders,
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    tokenizer = Tokenizer(backend, "</s>")
    ids = tokenizer.encode("世 a é😀")
    assert [text for text in streamed(tokenizer, ids) if text] == ["世", " a", " ", "é", "😀"]
    assert TextStream(tokenizer, continues=True).add(*ids) == " 世 a é😀"


def test_rows_past_the_tokenizer_are_never_chosen(tokenizer):
    model = random_model({"model.vocab_size": 384})
    model.head.weight.data[VOCAB:] *= 100
    for options in ({"temperature": 0}, {"top_k": 5, "seed": 0}, {"top_p": 0.5, "seed": 0}, {"beams": 2}):
        assert max(LanguageModel(model, tokenizer).stream_ids("a", max_tokens=20, **options)) < VOCAB


def test_an_empty_prompt_starts_a_document(lm):
    assert next(lm.stream_ids("", **GREEDY)) == lm.logits([[lm.tokenizer.bos_id]]).argmax()


@pytest.mark.parametrize(("spare", "warnings"), [(-3, 1), (5, 1), (24, 0)])
def test_text_goes_on_past_the_context_with_one_warning(lm, monkeypatch, spare, warnings):
    text, said = lm.generate(PROMPTS[2], **GREEDY), []
    monkeypatch.setattr(language_model.log, "warning", lambda *message: said.append(message))
    lm.context_length = len(lm.encode(PROMPTS[2])) + spare
    assert lm.generate(PROMPTS[2], **GREEDY) == text and len(said) == warnings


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
    ids = replace(Sampling(temperature=1), **options).choose(logits, torch.Generator().manual_seed(0))
    assert (ids.bincount(minlength=4) / 20_000).tolist() == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.012
    )


def test_values_out_of_range_are_refused(lm):
    bad = {"temperature": [-1, float("nan"), "1"], "top_k": [0, 1.5], "top_p": [0, 2], "max_tokens": [-1, None]}
    for name, values in (bad | {"beams": [0], "seed": [-1], "stop": ["", [3], 3]}).items():
        for value in values:
            with pytest.raises(UserError, match=f"{name.replace('_', '-')} is .* must be"):
                lm.stream("a", **{name: value})
    for prompt, options, message in [
        ("a", {"beams": 2, "top_k": 3}, "does not sample"),
        ("a", {"max_new_tokens": 2}, "no option max_new_tokens"),
        ("\udc80", {}, "UTF-8"),
        (None, {}, "UTF-8"),
        ("a", {"images": [object()]}, "list of paths"),
        (["a"], {"images": ["a.png"]}, "list of paths"),
    ]:
        with pytest.raises(UserError, match=message):
            lm.generate(prompt, **options)
    for ids in ([[1, 2], [3]], "text", [1], [[VOCAB]]):
        with pytest.raises(UserError, match="input_ids must be"):
            lm.logits(ids)


@pytest.mark.parametrize("device", DEVICES)
def test_a_trained_model_loads_in_both_types(trained, device):
    exact, rounded = (llm.load(trained, dtype, device) for dtype in ("fp32", "bf16"))
    ids = [exact.encode("Document 7.\nThe river")]
    assert (exact.logits(ids) - rounded.logits(ids)).abs().mean() < 0.05
    assert "river" in rounded.generate("Document 7.\n", max_tokens=150, seed=0).lower()


def test_the_command_asks_for_prompts_on_a_terminal(trained, monkeypatch, capsys):
    first, second = llm.load(trained).generate(["Document", "the river"], stop="\n", **GREEDY)
    generate.command(str(trained), "Document", stop=["\\n"], as_json=True, **GREEDY)
    assert json.loads(capsys.readouterr().out)["text"] == first
    monkeypatch.setattr(sys, "stdin", io.StringIO("Document\nthe river\n"))
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    generate.command(str(trained), stop=["\\n"], **GREEDY)
    assert capsys.readouterr().out == f"> {first}\n> {second}\n> \n"
