import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llm.data.shards import Shard, ShardManifest, ShardSet, Split
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.prep import shard
from llm.prep.bpe import EOS, train_bpe
from llm.prep.encode import find_tokenizer
from llm.prep.sources import Corpus
from llm.prep.writer import SplitWriter, token_dtype
from tests.support import VOCAB, prose, stored, write_jsonl

TEXTS = ["one\r\ntwo", "a\u2028b\u2029c\x85d", "é世 😀", " spaced \n"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


@pytest.fixture
def make(tokenizer, tmp_path_factory):
    def make(*inputs, val=0.0, **options):
        corpus = Corpus.find(list(map(str, inputs)))
        return shard.write_shards(corpus, tokenizer, tmp_path_factory.mktemp("out"), val, **options)

    return make


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("A [1].JSONL", b"\xef\xbb\xbf" + LINES.replace(b"}\n", b"}\r\n\r\n").rstrip()),
        ("a.json.gz", gzip.compress(LINES[:30]) + gzip.compress(LINES[30:])),
        ("a.jsonl.zst", b"".join(pa.compress(part, "zstd", asbytes=True) for part in (LINES[:30], LINES[30:]))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_as_people_save_them(make, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert stored(make(tmp_path / name), "train") == TEXTS


def test_parquet_and_text_in_one_folder(make, tmp_path):
    pq.write_table(pa.table({"id": range(5), "text": [*TEXTS, None]}), tmp_path / "a.parquet", row_group_size=2)
    (tmp_path / "b.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    (tmp_path / "LICENSE.txt").write_text("terms")
    (tmp_path / "README.md").write_text("about the data")
    (tmp_path / "manifest.json").write_text("{\n}")
    shards = make(tmp_path, tmp_path / "b*.txt")
    assert stored(shards, "train") == [*TEXTS, "one\ntwo\n"]
    assert shards.manifest.skipped == {"empty": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + b'{"text": "cut', "a.jsonl, line 5"),
        ("a.jsonl", b'{"body": "x"}\n', r"line 1: no field `text` among \['body'\]"),
        ("a.jsonl", b'{"text": 3}\n', "holds int"),
        ("a.json", b'[{"text": "x"}]', "one JSON object"),
        ("a.jsonl", LINES + b'{"text": "\xe9"}', "line 5: not UTF-8"),
        ("a.txt", "caf\xe9".encode("utf-16"), "a.txt is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-12], "a.jsonl.gz cannot be read"),
        ("a.txt.zst", pa.compress(LINES, "zstd", asbytes=True)[:-5], "a.txt.zst cannot be read"),
        ("a.parquet", b"text", "cannot be read as Parquet"),
        ("a.csv", b"text\nx\n", "not supported"),
        ("a.txt", b"", "holds no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing(tokenizer, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        shard.write_shards(Corpus.find([str(tmp_path / name)]), tokenizer, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_odd_documents_are_kept_repaired_or_counted(make, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"text": t}) for t in ["", None, "a\ud800", "x" * 1_200_000])
    )
    shards = make(tmp_path)
    assert stored(shards, "train") == ["a\ufffd", "x" * 1_200_000]
    assert shards.manifest.skipped == {"empty": 2}


def test_text_that_spells_eos_stays_text(tokenizer, tmp_path):
    texts = [f"before {i} {EOS} after" for i in range(10)]
    tokenizer.save(tmp_path / "tokenizer")
    corpus = Corpus([write_jsonl(tmp_path / "a.jsonl", texts)])
    shards = shard.write_shards(corpus, find_tokenizer(str(tmp_path / "tokenizer")), tmp_path / "out", 0.0)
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


def test_a_long_file_is_one_document_across_shards(make, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "BATCH_CHARS", 100_000)
    text = prose(0, 250_000)
    (tmp_path / "book.txt").write_text(text)
    shards = make(tmp_path, shard_tokens=100_000)
    assert len(shards.manifest.splits["train"]) > 3
    assert [ids.tolist() for ids in shards.train.documents()] == [[*tokenizer.encode_prompt(text), tokenizer.eos_id]]


def test_the_users_own_validation_set(make, tmp_path):
    train, val = write_jsonl(tmp_path / "a.jsonl", ["a", "b", "c"]), write_jsonl(tmp_path / "v.jsonl", ["c", "d"])
    shards = make(train, val=Corpus([val]))
    assert (stored(shards, "train"), stored(shards, "val")) == (["a", "b"], ["c", "d"])
    assert shards.manifest.skipped == {"in validation": 1}
    with pytest.raises(UserError, match="in both"):
        make(tmp_path / "*.jsonl", val=Corpus([val]))


def test_large_ids_do_not_wrap(tokenizer, tmp_path):
    assert (token_dtype(65_536), token_dtype(65_537)) == (np.uint16, np.uint32)
    large = Tokenizer(tokenizer.backend, EOS)
    large.vocab_size = 70_001
    writer = SplitWriter(tmp_path, "train", large)
    writer.add(np.array([65_535, 65_536, 70_000], np.uint32))
    manifest = ShardManifest(
        tokenizer_fingerprint="", vocab_size=70_001, dtype="<u4", splits={"train": writer.finish()}, skipped={}
    )
    assert Split(tmp_path, manifest, "train").tokens(0, 3).tolist() == [65_535, 65_536, 70_000]
    with pytest.raises(UserError, match="holds id 70000"):
        Split(tmp_path, manifest.model_copy(update={"vocab_size": 70_000}), "train").tokens(0, 3)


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
    assert split.edges(2 * size - 5, 2 * size - 1).tolist() == [2 * size - 1]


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
    (folder / "manifest.json").write_text('{"format": "llm-shards", "version": 2}')
    with pytest.raises(UserError, match="needs a newer"):
        ShardSet(folder)


def test_a_swapped_tokenizer_is_refused_with_both_fingerprints(shards, tmp_path):
    other = train_bpe(Corpus([write_jsonl(tmp_path / "a.jsonl", [prose(i).upper() for i in range(20)])]), VOCAB)
    folder = shutil.copytree(shards.folder, tmp_path / "copy")
    other.save(folder / "tokenizer")
    with pytest.raises(UserError, match=f"{other.fingerprint}.*{shards.tokenizer.fingerprint}"):
        _ = ShardSet(folder).tokenizer


def test_a_killed_job_is_refused_and_redone(corpus, tokenizer, shards, tmp_path):
    (tmp_path / ".llm-partial").mkdir()
    (tmp_path / ".llm-partial" / "train-00000.tokens").write_bytes(b"half")
    with pytest.raises(UserError, match="unfinished"):
        ShardSet(tmp_path)
    assert shard.write_shards(corpus, tokenizer, tmp_path, val=0.1).manifest == shards.manifest
    with pytest.raises(UserError, match="already exists"):
        shard.write_shards(corpus, tokenizer, tmp_path)
