import gzip
import struct

import numpy as np
import pytest
from typer.testing import CliRunner

from llm.cli.app import app
from llm.data.shards import ShardSet
from llm.errors import UserError
from tests.support import prose, stored

TEXTS = [prose(i, 10 + 100 * (i % 4)) for i in range(20)]


def joined(documents, dtype="<u2"):
    return np.concatenate(documents).astype(dtype).tobytes()


def megatron(folder, documents, eos, dtype="<i4"):
    sequences = [half for ids in documents for half in (ids[:5], ids[5:])]
    lengths, edges = np.array(list(map(len, sequences))), [0, *range(0, len(sequences) + 1, 2)]
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"<i4": 4, "<u2": 8}[dtype], len(lengths), len(edges))
    starts = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    (folder / "a_text_document.idx").write_bytes(header + joined([lengths], "<i4") + joined([starts, edges], "<i8"))
    (folder / "a_text_document.bin").write_bytes(joined(sequences, dtype))


def llmc(folder, documents, eos, name="fineweb_train"):
    for number, ids in enumerate(np.array_split(np.concatenate([[eos, *ids] for ids in documents]), 3), 1):
        header = joined([[20240520, 1, len(ids)], [0] * 253], "<i4")
        (folder / f"{name}_{number:06d}.bin").write_bytes(header + joined([ids]))


def numpy_files(folder, documents, eos):
    for number, ids in enumerate(np.array_split(np.concatenate([[eos, *ids] for ids in documents]), 3), 1):
        np.save(folder / f"edu_train_{number:06d}.npy", ids.astype(np.uint16))


def nanogpt(folder, documents, eos, name="train.bin", dtype="<u2"):
    (folder / name).write_bytes(joined([[*ids, eos] for ids in documents], dtype))
    (folder / "meta.pkl").write_bytes(b"never opened")


def olmo(folder, documents, eos):
    nanogpt(folder, documents, eos, "part-0.npy")
    ends = np.cumsum([len(ids) + 1 for ids in documents])
    rows = "".join(f"{end - len(ids) - 1},{end},id,src,1\n" for end, ids in zip(ends, documents, strict=True))
    (folder / "part-0.csv.gz").write_bytes(gzip.compress(rows.encode()))


def datatrove(folder, documents, eos):
    nanogpt(folder, documents, eos, "00000_unshuffled.ds", "<u4")
    (folder / "00000_unshuffled.ds.index").write_bytes(joined([np.cumsum([len(d) + 1 for d in documents])], "<u8"))
    (folder / "00000_unshuffled.ds.metadata").write_text("gpt2|4\n5\n5")


@pytest.fixture
def write(tokenizer, tmp_path):
    return lambda how, texts=TEXTS, **more: how(tmp_path, list(map(tokenizer.encode, texts)), tokenizer.eos_id, **more)


@pytest.mark.parametrize("how", [megatron, llmc, numpy_files, nanogpt, olmo, datatrove])
def test_every_document_comes_back(make, write, tokenizer, tmp_path, small_pieces, how):
    write(how)
    documents = [ids.tolist() for ids in make(tmp_path).train.documents()]
    assert documents == [[*tokenizer.encode_prompt(text), tokenizer.eos_id] for text in TEXTS]


def test_megatrons_files_are_named_without_a_suffix(make, write, tmp_path):
    write(megatron, dtype="<u2")
    assert stored(make(tmp_path / "a_text_document"), "train") == TEXTS


def test_their_own_validation_split_is_kept(write, tokenizer, tmp_path, tmp_path_factory):
    write(llmc)
    write(llmc, texts=["held out", TEXTS[0]], name="fineweb_val")
    tokenizer.save(work := tmp_path_factory.mktemp("work"))
    command = ["shard", str(tmp_path), "--tokenizer", str(work), "--out", str(work / "out")]
    assert "validation split already" in str(CliRunner().invoke(app, [*command, "--val-fraction", "0.1"]).exception)
    assert CliRunner().invoke(app, command).exit_code == 0
    shards = ShardSet(work / "out")
    assert (stored(shards, "train"), stored(shards, "val")) == (TEXTS[1:], ["held out", TEXTS[0]])


@pytest.mark.parametrize(
    ("how", "pattern", "change", "message"),
    [
        (megatron, "*.bin", lambda data: data[:-4], "does not describe"),
        (megatron, "*.idx", lambda data: data[:-4], "cut off"),
        (megatron, "*.idx", lambda data: data[:300] + b"\xff" + data[301:], "does not describe its sequences"),
        (llmc, "*2.bin", lambda data: data[:-2], "are not its"),
        (llmc, "*2.bin", lambda data: struct.pack("<i", 20240326) + data[4:], "no stream of ids"),
        (nanogpt, "*.bin", lambda data: data + bytes(200), "ends in zeros"),
        (nanogpt, "*.bin", lambda data: data[:-1], "whole ids"),
        (nanogpt, "*.bin", lambda data: data[:8] + b"\xff\xff" + data[10:], "token 5: id 65535"),
        (datatrove, "*.ds", lambda data: data[:-4], "does not describe"),
    ],
)
def test_damage_is_named(make, write, tmp_path, how, pattern, change, message):
    write(how)
    [path] = tmp_path.glob(pattern)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        make(tmp_path)


def test_wide_ids_are_not_read_as_narrow_ones(make, write, tmp_path):
    write(nanogpt, dtype="<u4")
    with pytest.raises(UserError, match="--id-bytes 4"):
        make(tmp_path)
    assert stored(make(tmp_path, id_bytes=4), "train") == TEXTS
