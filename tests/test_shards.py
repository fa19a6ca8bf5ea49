import json
import shutil

import numpy as np
import pytest
import tokenizers

from llm.data.shards import Shard, ShardManifest, ShardSet, Split, token_dtype
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.prep import assemble, dedup, readers, shard, tasks
from llm.prep.bpe import EOS, train_bpe
from llm.prep.encode import find_tokenizer
from llm.prep.sources import Corpus
from tests.support import VOCAB, prose, stored, write_jsonl


def test_odd_documents_are_kept_repaired_or_counted(make, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"text": t}) for t in ["", None, "a\ud800", "x" * 1_200_000])
    )
    shards = make(tmp_path)
    assert stored(shards, "train") == ["a\ufffd", "x" * 1_200_000]
    assert shards.manifest.skipped == {"empty": 2}


def test_text_that_spells_eos_stays_text(tokenizer, tmp_path, small_pieces):
    texts = [f"before {i} {EOS} after" * 30 for i in range(10)]
    tokenizer.save(tmp_path / "tokenizer")
    corpus = Corpus.find([write_jsonl(tmp_path / "a.jsonl", texts)])
    shards = shard.write_shards(corpus, find_tokenizer(str(tmp_path / "tokenizer")), tmp_path / "out", 0.0, workers=2)
    assert (shards.train.tokens(0, shards.train.num_tokens) == tokenizer.eos_id).sum() == 10
    assert stored(shards, "train") == texts


def test_the_split_is_by_content_and_stable(make, tmp_path):
    texts = [prose(i) for i in range(300)]
    first = make(write_jsonl(tmp_path / "a.jsonl", texts), val=0.1)
    more = make(write_jsonl(tmp_path / "b.jsonl", [prose(i) for i in range(600, 0, -1)]), tmp_path / "a.jsonl", val=0.1)
    assert sorted(stored(first, "train") + stored(first, "val")) == sorted(texts)
    assert 15 < first.val.num_documents < 45
    assert set(stored(more, "val")) & set(texts) == set(stored(first, "val"))
    assert not set(stored(more, "val")) & set(stored(more, "train"))


@pytest.mark.parametrize("fraction", [1e-9, 0.01, 0.2, 0.99])
@pytest.mark.parametrize(("count", "words"), [(1, 10), (1, 20_000), (1, 250_000), (2, 10), (3, 9000), (40, 30)])
def test_neither_split_is_ever_empty(make, tmp_path, count, words, fraction):
    texts = [prose(i, words) for i in range(count)]
    shards = make(write_jsonl(tmp_path / "a.jsonl", texts), val=fraction)
    train, val = ("".join(stored(shards, split)) for split in ("train", "val"))
    assert train and val
    assert sorted(train + val) == sorted("".join(texts))
    if words > 1000 and fraction == 0.2:
        assert 0.05 < len(val) / len(train + val) < 0.4


def test_a_long_file_is_one_document_with_the_whole_texts_ids(make, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(assemble, "CHUNK_TOKENS", 10_000)
    monkeypatch.setattr(readers, "BLOCK", 100_000)
    text = prose(0, 200_000)
    (tmp_path / "book.txt").write_text(text)
    shards = make(tmp_path)
    assert [ids.tolist() for ids in shards.train.documents()] == [[*tokenizer.encode_prompt(text), tokenizer.eos_id]]


def test_duplicates_are_dropped_across_inputs_and_all_is_accounted_for(make, tmp_path, monkeypatch):
    monkeypatch.setattr(dedup, "BUCKET_DOCUMENTS", 50)
    monkeypatch.setattr(tasks, "PART_CHARS", 20_000)
    books = [prose(0, 200_000), prose(0, 200_000) + " and more"]
    texts = [*(prose(i % 170) for i in range(300)), "", *books, books[0]]
    files = [write_jsonl(tmp_path / f"{n}.jsonl", texts[n::2]) for n in range(2)]
    assert stored(make(*files, dedup=True), "train") == list(dict.fromkeys(filter(None, texts[::2] + texts[1::2])))
    shards = make(*files, dedup=True, val=0.2)
    manifest, written = shards.manifest, shards.train.num_documents + shards.val.num_documents
    assert (manifest.read, manifest.skipped) == (304, {"duplicate": 131, "empty": 1})
    assert manifest.divided > 0 and manifest.read + manifest.divided == written + 132


def test_the_users_own_validation_set(make, tmp_path):
    train, val = write_jsonl(tmp_path / "a.jsonl", ["a", "b", "c"]), write_jsonl(tmp_path / "v.jsonl", ["c", "d"])
    shards = make(train, val=Corpus.find([val]))
    assert (stored(shards, "train"), stored(shards, "val")) == (["a", "b"], ["c", "d"])
    assert shards.manifest.skipped == {"in validation": 1}
    book = prose(0, 200_000)
    shards = make(write_jsonl(tmp_path / "b.json", [book + "." * 9000]), val=Corpus.find([write_jsonl(val, [book])]))
    assert (shards.manifest.skipped, shards.manifest.trimmed) == ({}, 1)
    val = write_jsonl(val, ["c"])
    with pytest.raises(UserError, match="in both"):
        make(tmp_path / "*.jsonl", val=Corpus.find([val]))


def test_large_ids_do_not_wrap(tmp_path):
    assert (token_dtype(65_536), token_dtype(65_537)) == (np.uint16, np.uint32)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(70_000)} | {EOS: 70_000}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    corpus = Corpus.find([write_jsonl(tmp_path / "a.jsonl", ["65535 65536"])])
    large = shard.write_shards(corpus, Tokenizer(backend, EOS), tmp_path / "out", 0.0)
    assert large.train.tokens(0, 3).tolist() == [65_535, 65_536, 70_000]
    with pytest.raises(UserError, match="holds id 70000"):
        Split(large.folder, large.manifest.model_copy(update={"vocab_size": 70_000}), "train").tokens(0, 3)


def test_offsets_past_4_gib(tmp_path):
    size = 2**32 + 10
    with (tmp_path / "big.tokens").open("wb") as file:
        file.seek(2 * (size - 2))
        file.write(np.array([7, 8], "<u2").tobytes())
    (tmp_path / "big.edges").write_bytes(np.array([size - 1, size], "<u8").tobytes())
    big = Shard(name="big", tokens=size, documents=2, tokens_sha256="", edges_sha256="")
    manifest = ShardManifest(
        tokenizer_fingerprint="", vocab_size=9, dtype="<u2", splits={"train": [big] * 2}, skipped={}
    )
    split = Split(tmp_path, manifest, "train")
    assert split.tokens(size - 3, size + 1).tolist() == [0, 7, 8, 0]
    assert split.spans(np.array([0, 2])).tolist() == [[0, size - 1], [size, 2 * size - 1]]


def test_damage_is_named(shards, tmp_path):
    folder = shutil.copytree(shards.folder, tmp_path / "copy")
    path = folder / "train-00000.tokens"
    path.write_bytes(b"\x01\x00" + path.read_bytes()[2:])
    with pytest.raises(UserError, match=r"train-00000\.tokens is damaged: its checksum"):
        ShardSet(folder).train.check(checksums=True)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(UserError, match=r"train-00000\.tokens is damaged: it has"):
        ShardSet(folder)
    path.unlink()
    with pytest.raises(UserError, match=r"train-00000\.tokens is missing"):
        ShardSet(folder)
    (folder / "manifest.json").write_text('{"format": "llm-shards", "version": 99}')
    with pytest.raises(UserError, match="needs a newer"):
        ShardSet(folder)


def test_a_swapped_tokenizer_is_refused_with_both_fingerprints(shards, tmp_path):
    other = train_bpe([prose(i).upper() for i in range(20)], VOCAB)
    folder = shutil.copytree(shards.folder, tmp_path / "copy")
    other.save(folder / "tokenizer")
    with pytest.raises(UserError, match=f"{other.fingerprint}.*{shards.tokenizer.fingerprint}"):
        _ = ShardSet(folder).tokenizer
