import csv
import functools
import gzip
import http.server
import io
import json
import threading

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.errors import UserError
from llm.prep import readers
from llm.prep.inputs import find_file
from llm.prep.readers import read_file
from llm.prep.records import Options, Share
from llm.prep.sources import Corpus
from tests.support import prose, stored, write_jsonl

TEXTS = ["one\r\ntwo", "a\u2028b\u2029c\x85d", 'é世 😀, "quoted"; <|end_of_text|>', " spaced \n"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()
ARRAY = json.dumps(RECORDS, indent=1, ensure_ascii=False).encode()
BOM = b"\xef\xbb\xbf"


def by_name(value):
    return value if isinstance(value, str) else ""


def table(delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([(), ("id", "text"), *enumerate(TEXTS), ()])
    return text.getvalue().encode()


def columns(writer, records=RECORDS, rows=3):
    data, sink = pa.Table.from_pylist(records), io.BytesIO()
    with writer(sink, data.schema) as file:
        for batch in data.to_batches(rows):
            file.write_batch(batch)
    return sink.getvalue()


def frames(data, codec):
    return b"".join(pa.compress(part, codec, asbytes=True) for part in (data[:30], data[30:]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("A [1] *é.JSONL", BOM + LINES.replace(b"}\n", b"}\r\n\r\n").rstrip()),
        ("a.json.gz", frames(LINES, "gzip")),
        ("a.jsonl.ZST", frames(LINES, "zstd")),
        ("array.json", BOM + b"\r\n" + ARRAY.replace(b"\n", b"\r\n")),
        ("array.json.zst", frames(ARRAY, "zstd")),
        ("a.csv", BOM + table(",")),
        ("excel.CSV", table(";").replace(b"id;text", b"ID;Text")),
        ("a.csv.gz", gzip.compress(table("\t"))),
        ("a.PARQUET", columns(pq.ParquetWriter)),
        ("stream.arrow", columns(pa.ipc.new_stream)),
        ("a.feather", columns(pa.ipc.new_file)),
    ],
    ids=by_name,
)
def test_records_as_people_save_them(make, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert stored(make(tmp_path / name), "train") == TEXTS


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", "feather"])
def test_the_pieces_of_a_file_hold_each_document_once(make, tmp_path, small_pieces, kind):
    texts, path = [prose(i, 10 + 70 * (i % 3) ** 2) for i in range(30)], tmp_path / f"a.{kind}"
    writer = {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_stream, "feather": pa.ipc.new_file}.get(kind)
    path.write_bytes(columns(writer, [{"text": t} for t in texts])) if writer else write_jsonl(path, texts)
    assert len(Corpus.find([path]).pieces()) > 5 and stored(make(path), "train") == texts


@given(st.lists(st.text("a\n<|é", min_size=1).filter(lambda t: t == t.strip() and "<|>" not in t)), st.integers(1, 9))
def test_a_separator_is_found_across_blocks(tmp_path_factory, texts, block):
    path = tmp_path_factory.getbasetemp() / "stories.txt"
    path.write_bytes(BOM + "\n<|>\n".join(texts).replace("\n", "\r\n").encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK", block)
        assert [text for (text,) in read_file(find_file(str(path)), Share(), Options(separator="<|>"))] == texts


@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1), max_size=5), st.integers(1, 40), st.booleans())
def test_a_json_array_is_read_across_blocks(tmp_path_factory, texts, block, escaped):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps([{"id": 2**64, "text": text} for text in texts], ensure_ascii=escaped) + "\n", "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK", block)
        assert [text for (text,) in read_file(find_file(str(path)), Share(), Options())] == texts


def test_a_glob_gives_its_folders_too_and_ids_do_not_displace_text(make, tmp_path):
    (tmp_path / "b").mkdir()
    for name in ("a.txt", "b/c.txt"):
        (tmp_path / name).write_text(name)
    assert stored(make(tmp_path / "*"), "train") == ["a.txt", "b/c.txt"]
    (tmp_path / "x.bin").write_bytes(b"\1\0")
    with pytest.raises(UserError, match="both ids and text"):
        make(tmp_path)


def test_a_folder_gives_its_data_and_not_its_metadata(make, tmp_path):
    pq.write_table(pa.table({"id": range(5), "text": [*TEXTS, None]}), tmp_path / "a.parquet", row_group_size=2)
    files = {"b.txt": BOM + b"one\r\ntwo\r\n", "c.csv": b"text\nthree", "d.csv": b"rows\n4", "LICENSE.txt": b"terms"}
    for name, content in (files | {"README.md": b"about", "manifest.json": b"{\n}"}).items():
        (tmp_path / name).write_bytes(content)
    shards = make(tmp_path, tmp_path / "b*.txt")
    assert stored(shards, "train") == [*TEXTS, "one\ntwo\n", "three"]
    assert shards.manifest.skipped == {"empty": 1}


@pytest.mark.parametrize(
    ("name", "content", "message", "reason"),
    [
        ("a.jsonl", LINES + b'{"text": "cut', "a.jsonl, line 5, column 10", "broken"),
        ("a.jsonl", b'{"body": "x"}\n' + LINES, r"line 1: no field `text` among \['body'\]", "no text field"),
        ("a.jsonl", b'{"text": 3}\n' + LINES, "holds int", "no text field"),
        ("a.jsonl", b"[]\n" + LINES, "one JSON object", "broken"),
        ("a.jsonl", LINES + b'{"text": "\xe9"}', "line 5: not UTF-8", "not UTF-8"),
        ("a.jsonl", b'\n{"text": "%b"}\n' % (b"x" * 500) + LINES, "line 2: the document is over the limit", "too long"),
        ("a.json", b'[{"text": "\xe9"},' + ARRAY[1:], "record 1: not UTF-8", "not UTF-8"),
        ("a.json", ARRAY + b"[]", "must be one JSON array", None),
        ("a.json", b'[{"body": 1},' + ARRAY[1:], "record 1: no field", "no text field"),
        ("a.csv", table(",") + b"1,b,c", "line 10: 3 values for 2 columns", "broken"),
        ("a.csv", table(",") + b"1,\xe9", "line 10: not UTF-8", "not UTF-8"),
        ("a.csv", b'text\n"open\nnext', "line 2: unexpected end of data", None),
        ("a.csv", b"body\nx", "no field `text`", None),
        ("a.json", ARRAY[:-9], "record 4: Unterminated", None),
        ("a.txt", b"one\ncaf\xe9", "a.txt, line 2: not UTF-8", None),
        ("a.txt", "caf\xe9".encode("utf-16"), "line 1: not UTF-8", None),
        ("a.jsonl.gz", gzip.compress(LINES)[:-12], "a.jsonl.gz cannot be read", None),
        ("a.txt.zst", frames(LINES, "zstd")[:-5], "a.txt.zst cannot be read", None),
        ("a.parquet", columns(pq.ParquetWriter)[:-5], "a.parquet cannot be read", None),
        ("a.arrow", columns(pa.ipc.new_stream)[:-30], "a.arrow cannot be read", None),
        ("a.zip", b"PK", "not supported", None),
        ("a.txt", b"", "holds no text", None),
    ],
    ids=by_name,
)
def test_bad_input_is_named_or_counted(make, tmp_path, monkeypatch, name, content, message, reason):
    monkeypatch.setattr(readers, "MAX_RECORD", 200)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        make(tmp_path / name, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    if reason:
        shards = make(tmp_path / name, skip_bad=True)
        assert (stored(shards, "train"), shards.manifest.skipped, shards.manifest.read) == (TEXTS, {reason: 1}, 5)
    else:
        with pytest.raises(UserError):
            make(tmp_path / name, skip_bad=True)
    csv.field_size_limit(2**26)


def test_a_separated_document_past_the_limit_is_skipped_whole(make, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD", 20)
    monkeypatch.setattr(readers, "BLOCK", 7)
    (tmp_path / "a.txt").write_bytes(b"one##" + b"x" * 99 + b"##\n\xff##two")
    shards = make(tmp_path, separator="##", skip_bad=True)
    assert (stored(shards, "train"), shards.manifest.skipped) == (["one", "two"], {"not UTF-8": 1, "too long": 1})


def test_urls(make, tmp_path, small_pieces):
    texts = [prose(i) for i in range(12)]
    files = {"a.jsonl": write_jsonl(tmp_path / "a.jsonl", texts).read_bytes(), "b.json.gz": gzip.compress(LINES)}
    for name, content in (files | {".hidden.txt": b"x", "README.md": b"about"}).items():
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}", content)
    for url in (f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/*.js*"):
        assert stored(make(url), "train") == texts + TEXTS
    (tmp_path / "b.json.gz").write_bytes(files["b.json.gz"])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            address = f"127.0.0.1:{server.server_port}"
            assert stored(make(f"http://{address}/b.json.gz?signature=secret"), "train") == TEXTS
            with pytest.raises(UserError, match=f"^http://{address}/c.txt: no such"):
                make(f"http://me:secret@{address}/c.txt?signature=secret")
        finally:
            server.shutdown()


def test_a_source_of_the_datasets_library(make, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    for name, texts in (("train-0", TEXTS[:3]), ("train-1", TEXTS[3:]), ("test-0", ["other"])):
        write_jsonl(folder / f"{name}.jsonl", texts)
    assert stored(make(f"hf:{folder}"), "train") == TEXTS
    assert stored(make(f"hf:{folder}::test"), "train") == ["other"]
    with pytest.raises(UserError, match="cannot be opened"):
        make(f"hf:{folder}::dev")
