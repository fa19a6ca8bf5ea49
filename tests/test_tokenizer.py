import http.server
import json
import threading

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.prep.bpe import EOS, MAX_SAMPLE_BYTES, SPECIAL_TOKENS, sample, train_bpe
from llm.prep.encode import BulkEncoder, find_tokenizer
from llm.prep.passages import Cutting
from llm.prep.sources import Corpus
from tests.support import VOCAB, prose, streamed

AWKWARD = "hello é世界 👩‍👩‍👧 \x00 a\r\nb   \t\u2028 it's 12345 ."


@given(st.text())
@example(AWKWARD)
@example(f"a{EOS}b")
def test_any_text_survives_a_tokenizer_that_saw_only_ascii(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert "".join(streamed(tokenizer, ids)) == text
    assert tokenizer.token_bytes[[tokenizer.bos_id, *ids, tokenizer.eos_id]].sum() == len(text.encode())
    assert BulkEncoder(tokenizer)([text])[0].tolist() == ids


def test_streaming_never_splits_a_character(tokenizer):
    assert [text for text in streamed(tokenizer, tokenizer.encode("é世😀")) if text] == ["é", "世", "😀"]


def test_special_tokens_count_within_the_size(tokenizer):
    assert tokenizer.vocab_size == tokenizer.backend.get_vocab_size() == VOCAB
    assert [tokenizer.backend.token_to_id(name) for name in SPECIAL_TOKENS] == list(range(VOCAB - 9, VOCAB))


def test_auto_tokenizer_gives_the_same_ids(tokenizer, tmp_path):
    from transformers import AutoTokenizer

    tokenizer.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs(AWKWARD).input_ids
    assert ids == tokenizer.encode_prompt(AWKWARD)
    assert theirs.decode(ids, skip_special_tokens=True) == AWKWARD
    assert (len(theirs), theirs.eos_token_id, theirs.pad_token_id) == (VOCAB, tokenizer.eos_id, tokenizer.pad_id)


def test_saved_truncation_and_padding_are_dropped(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=5000)
    backend.save(str(tmp_path / "tokenizer.json"))
    loaded = find_tokenizer(str(tmp_path))
    assert BulkEncoder(loaded)([prose(1, 500)])[0].tolist() == tokenizer.encode(prose(1, 500))
    assert loaded.fingerprint == tokenizer.fingerprint


def test_a_tokenizer_that_fastokens_refuses_still_encodes(tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.normalizer = tokenizers.normalizers.NFKC()
    normalising = Tokenizer(backend, EOS)
    assert BulkEncoder(normalising)(["ﬁn"])[0].tolist() == tokenizer.encode("fin")


def test_a_byte_that_the_vocabulary_lacks_is_dropped_as_tokenizers_drops_it(tokenizer):
    spec = json.loads(tokenizer.backend.to_str())
    spec["model"]["vocab"]["<unused>"] = spec["model"]["vocab"].pop(chr(256 + 4))
    lacking, texts = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)), EOS), ["one", "a\x04b", "two"]
    assert BulkEncoder(lacking)(texts)[0].tolist() == [index for text in texts for index in lacking.encode(text)]


def test_a_tokenizer_that_loses_text_is_warned_of(tmp_path, caplog):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "</s>": 1}, "a")).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    assert find_tokenizer(str(tmp_path)).eos_id == 1 and "does not keep all text" in caplog.text


def test_a_tokenizer_in_the_manner_of_sentencepiece_gives_a_long_documents_own_ids(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator([prose(0, 100).replace("\n", " "), "\n"], tokenizers.trainers.BpeTrainer(vocab_size=80))
    backend.add_special_tokens(["</s>"])
    spaced, text = Tokenizer(backend, "</s>"), prose(0, 100)
    parts = list(Cutting(0, 30).passages([text]))
    ids, lengths = BulkEncoder(spaced)(parts, ["", *(part[-2:] for part in parts[:-1])])
    assert len(lengths) > 5 and ids.tolist() == spaced.encode(text)
    assert spaced.token_bytes[ids].sum() == 1 + len(text)  # with the space that it puts first


@pytest.mark.parametrize(
    ("code", "reason"), [("GatedRepo", "gated repo.*Please log in"), ("RepoNotFound", "Not Found")]
)
def test_the_hubs_reason_for_a_refusal_is_passed_on(tmp_path, monkeypatch, code, reason):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Error-Message", "Please log in.")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(UserError, match=f"^owner/model is not a folder.*{reason}.*$"):
                find_tokenizer("owner/model")
        finally:
            server.shutdown()


def test_the_sample_is_capped_and_draws_on_every_file(tmp_path):
    letters = "aбγאبहกあ世ა"  # noqa: RUF001
    for letter in letters:
        (tmp_path / f"{ord(letter)}.txt").write_text(f"{letter * 5} " * 20_000, "utf-8")
    text = "".join(sample(Corpus.find([str(tmp_path)]), 100_000))
    assert 99_000 < len(text.encode()) <= 100_000
    assert set(letters) <= set(text)
    assert MAX_SAMPLE_BYTES < 2**31


@pytest.mark.parametrize("size", [0, 264, 10**9])
def test_an_impossible_size_is_refused(size):
    with pytest.raises(UserError, match="--vocab-size"):
        train_bpe(["text"], size)


@given(st.lists(st.sampled_from(["the", " river", "\n", "\n\n", ".", " ", "It's", "12", "/", "世"]), max_size=150))
def test_passages_keep_the_text_and_its_ids(tokenizer, words):
    text = "".join(f"{word} the " if i % 4 == 0 else word for i, word in enumerate(words))
    parts = list(Cutting(0, 16).passages([text]))
    assert "".join(parts) == text
    assert [index for part in parts for index in tokenizer.encode(part)] == tokenizer.encode(text)
    assert list(Cutting(0, 16).passages(text[i : i + 7] for i in range(0, len(text), 7))) == parts
