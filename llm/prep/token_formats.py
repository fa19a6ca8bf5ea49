"""Recognising the files of ids that Megatron, llm.c, nanoGPT, OLMo and datatrove write."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib import format as npy

from llm.errors import UserError
from llm.prep.inputs import File
from llm.prep.token_files import SCAN, TokenSource, Vocabulary
from llm.prep.token_indexes import megatron_header, mismatch, read_array

KINDS = {".bin", ".npy", ".ds"}
SIDECARS = (".idx", ".ds.index", ".ds.metadata", ".ds.loss")
LLMC = {20240520: "<u2", 20240801: "<u4"}  # by magic number
LLMC_OTHERS = {20240522, 20240326, 20240327, 20240328}
ZERO_TAIL = 32  # so many zeros at the end are no text


def is_sidecar(file: File) -> bool:
    name = file.path.name
    olmo = name.endswith(".csv.gz") and file.beside(name.removesuffix(".csv.gz") + ".npy")
    return name.lower().endswith(SIDECARS) or bool(olmo)


def token_sources(files: Sequence[File], vocabulary: Vocabulary) -> list[TokenSource]:
    names = [file.path.name for file in files]
    if any(n.endswith("_unshuffled.ds") for n in names) and any(n.endswith("_shuffled.ds") for n in names):
        raise UserError("datatrove's shuffled and unshuffled files hold the same documents. Give one kind.")
    sources: list[TokenSource] = []
    for source in (_identify(file, vocabulary) for file in files):
        if (last := sources[-1] if sources else None) and _continues(last, source):
            sources[-1] = replace(last, files=last.files + source.files, headers=last.headers + source.headers)
        else:
            sources.append(source)
    return sources


def _continues(before: TokenSource, after: TokenSource) -> bool:
    first, second = (re.fullmatch(r"(.*_)(\d+)\.\w+", file.url) for file in (before.files[-1], after.files[0]))
    alike = all(before.headers + after.headers) and before.dtype == after.dtype
    return bool(alike and first and second and (first[1], int(first[2]) + 1) == (second[1], int(second[2])))


def _identify(file: File, vocabulary: Vocabulary) -> TokenSource:
    if file.codec:
        raise UserError(f"{file} holds compressed ids. Decompress it.")
    magic, _, count = read_array(file, "<i4", 0, 3).tolist() if file.size >= 12 else (0, 0, 0)
    if file.kind == ".ds":
        return _datatrove(file, vocabulary)
    if file.kind == ".bin" and (index := file.beside(f"{file.path.stem}.idx")):
        return TokenSource((file,), (0,), megatron_header(index)[0], vocabulary, index)
    if magic in LLMC_OTHERS:
        raise UserError(f"{file} is a file of llm.c that holds no stream of ids. Leave it out.")
    if magic in LLMC:
        return _sized(file, 1024, LLMC[magic], count, vocabulary)
    if magic == int.from_bytes(b"\x93NUM", "little", signed=True):
        return _numpy(file, vocabulary)
    return _raw(file, vocabulary)


def _numpy(file: File, vocabulary: Vocabulary) -> TokenSource:
    with file.open() as stream:
        try:
            is_old = npy.read_magic(stream) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(stream)
        except ValueError:
            raise UserError(f"{file} is cut off or damaged. Get it again.") from None
        if len(shape) != 1 or dtype.kind not in "iu":
            raise UserError(f"{file} holds {dtype} of shape {shape}, not one row of ids. Leave it out.")
        return _sized(file, stream.tell(), dtype.str, shape[0], vocabulary)


def _sized(file: File, header: int, dtype: str, count: int, vocabulary: Vocabulary) -> TokenSource:
    if file.size != header + count * np.dtype(dtype).itemsize:
        raise UserError(f"{file} has {file.size:,} bytes, which are not its {count:,} ids. Get it again.")
    return TokenSource((file,), (header,), dtype, vocabulary)


def _raw(file: File, vocabulary: Vocabulary) -> TokenSource:
    width = vocabulary.id_bytes or (2 if vocabulary.size <= 1 << 16 else 4)
    if file.size % width:
        raise UserError(f"{file} does not hold whole ids of {width} bytes. Check --id-bytes, or get it again.")
    count = file.size // width
    dtype, length = f"<u{width}", min(count, ZERO_TAIL)
    head, tail = (read_array(file, dtype, width * at, length) for at in (0, count - length))
    if count >= ZERO_TAIL and not tail.any():
        raise UserError(f"{file} ends in zeros, as an interrupted job leaves it. Write it again.")
    if width == 2 and count >= 4 and not head[1::2].any():
        raise UserError(f"{file} has a zero in every second place, as ids of 4 bytes would. Pass --id-bytes 4.")
    index = file.beside(f"{file.path.stem}.csv.gz") if file.kind == ".npy" else None
    return TokenSource((file,), (0,), dtype, vocabulary, index)


def _datatrove(file: File, vocabulary: Vocabulary) -> TokenSource:
    if not (index := file.beside(f"{file.path.name}.index")):
        return _raw(file, vocabulary)
    if (mask := file.beside(f"{file.path.name}.loss")) and not read_array(mask, "u1", 0, min(mask.size, SCAN)).all():
        raise UserError(
            f"{mask} keeps some ids out of the loss, which shards cannot. Move it away to train on them all."
        )
    count = int(read_array(index, "<u8", index.size - 8, 1)[0]) if index.size else 0
    if file.size not in (2 * count, 4 * count):
        raise mismatch(index, file)
    return TokenSource((file,), (0,), "<u2" if file.size == 2 * count else "<u4", vocabulary, index)
