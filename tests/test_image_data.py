import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from llm.data import images
from llm.data.batches import IGNORE, Loader
from llm.data.mixture import Mixture
from llm.errors import UserError
from tests.support import VISION, picture, prose, resolved, stored, write_captions

CAPTIONS = [f"Picture {number}." for number in range(6)]


def files_of(split):
    return [
        data for start, stop in split.spans(np.arange(split.num_documents)) for *_, data in split.images(start, stop)
    ]


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def webdataset(folder):
    for number, own in enumerate((range(4), range(4, 6))):
        members = {f"a/{n}.seg.PNG": picture(n) for n in own} | {f"a/{n}.txt": CAPTIONS[n].encode() for n in own[1:]}
        members |= {f"a/{own[0]}.json": json.dumps({"caption": CAPTIONS[own[0]]}).encode()}
        write_tar(folder / f"{number:05d}.tar", dict(sorted(members.items())))
        pq.write_table(pa.table({"caption": ["metadata"]}), folder / f"{number:05d}.parquet")
    return folder


def parquet(folder):
    rows = [{"image": {"bytes": picture(n), "path": None}, "text": text} for n, text in enumerate(CAPTIONS)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    return folder


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_captions(folder, CAPTIONS).parent,
        parquet,
        webdataset,
        lambda folder: webdataset(folder) / "{00000..00001}.tar",
    ],
)
def test_captioned_images_are_stored_as_they_are(make, tmp_path, small_pieces, write):
    shards = make(source := write(tmp_path))
    assert stored(shards, "train") == CAPTIONS and files_of(shards.train) == list(map(picture, range(6)))
    assert shards.manifest.version == 2
    shards.train.check(checksums=True)
    text = make(source, images=False)
    assert (stored(text, "train"), text.train.num_images, text.manifest.version) == (CAPTIONS, 0, 1)


def test_interleaved_documents_keep_their_order(make, tokenizer, tmp_path):
    write_captions(tmp_path, CAPTIONS)
    records = [
        {"texts": ["one", None, "two", None], "images": [None, "pictures/0.png", None, "pictures\\1.png"]},
        {"text": "one<image>two<|image|>", "images": ["pictures/0.png", str(tmp_path / "pictures/1.png")]},
        {"text": "one<image>two<image>", "image": ["pictures/0.png", "pictures/1.png"]},
        {"text": "one", "image": None},
        {"text": "two", "images": "pictures/2.png"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    shards, marker = make(tmp_path / "a.jsonl"), images.markers(tokenizer).image
    one, two = tokenizer.encode("one"), tokenizer.encode("two")
    expected = [[*one, marker, *two, marker]] * 3 + [one, [marker, *two]]
    assert [ids.tolist()[1:-1] for ids in shards.train.documents()] == expected
    assert files_of(shards.train) == [picture(0), picture(1)] * 3 + [picture(2)]


def test_an_image_stays_on_one_side_and_only_equal_captions_are_duplicates(make, tmp_path):
    lists = [write_captions(tmp_path / name, [f"{name[0]} {n}" for n in range(30)]) for name in ("a", "b", "b2")]
    shards = make(*lists, val=0.3, dedup=True)
    train, val = files_of(shards.train), files_of(shards.val)
    assert val and not set(train) & set(val) and len(train + val) == 60 and shards.manifest.skipped == {"duplicate": 30}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "is corrupt"),
        (lambda path: Image.new("1", (10_000, 9000)).save(path), "has more than"),
    ],
)
def test_a_bad_image_is_named_and_finished_work_is_kept(make, tmp_path, small_pieces, change, message):
    path, out = write_captions(tmp_path, CAPTIONS), tmp_path / "out"
    change(tmp_path / "pictures" / "5.png")
    with pytest.raises(UserError, match=rf"line 6: pictures/5\.png {message}"):
        make(path, out=out)
    (tmp_path / "pictures" / "0.png").unlink()  # it has been stored
    shards = make(path, out=out, skip_bad=True)
    assert (files_of(shards.train), shards.manifest.skipped) == (list(map(picture, range(5))), {"bad image": 1})


@pytest.mark.parametrize("length", [700, 1024, 2048 + 100])
def test_a_cut_off_tar_is_named(make, tmp_path, length):
    path = write_tar(tmp_path / "a.tar", {"0.txt": b"x", "0.png": picture(0)[:300], "1.png": picture(1)})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"a\.tar cannot be read"):
        make(path, skip_bad=True)


def test_a_pass_serves_every_image_whole_without_a_loss_on_it(make, shards, tokenizer, tmp_path):
    captions = [prose(n, 30) if n % 5 == 0 else f"Picture {n}." for n in range(20)]
    folder, markers = make(write_captions(tmp_path, captions)).folder, images.markers(tokenizer)
    sources = [{"path": str(path)} for path in (folder, shards.folder)]
    config = resolved(VISION | {"data.path": None, "data.sources": sources, "train.batch_size": 2})
    data, vision = Mixture(config.data, config.model.vision), config.model.vision
    seen, targets = [], []
    for step in range(1, 1 + data.num_sequences(data.sources[0].train, 37)):
        [batch] = Loader(config, data).train_step(step)
        halves = [Loader(config, data, rank, 2).train_step(step)[0] for rank in range(2)]
        assert np.array_equal(batch.tiles_N3SS, halves[0].tiles_N3SS) and not len(halves[1].tiles_N3SS)
        assert np.array_equal(batch.patch_places, np.flatnonzero(batch.tokens_BT == markers.patch))
        assert len(batch.patch_places) == len(batch.tiles_N3SS) * vision.tokens_per_tile
        assert (batch.tokens_BT == markers.image_start).sum() == (batch.tokens_BT == markers.image_end).sum()
        assert not np.isin(batch.targets_BT, markers).any()
        seen += [tile.tobytes() for tile in batch.tiles_N3SS]
        targets.append(tokenizer.decode(batch.targets_BT[0][batch.targets_BT[0] != IGNORE].tolist()))
    expected = [tile.tobytes() for n in range(20) for tile in images.tiles(images.open_image(picture(n), ""), vision)]
    assert sorted(seen) == sorted(expected) and len(expected) > 20
    assert all(any(text in own for own in targets) for text in captions if len(text) < 20)


def test_images_need_a_model_and_a_sequence_that_can_hold_them(make, tmp_path):
    config = resolved(VISION | {"data.path": str(make(write_captions(tmp_path, CAPTIONS)).folder)})
    with pytest.raises(UserError, match=r"need model\.vision"):
        Mixture(config.data).check_length(37)
    with pytest.raises(UserError, match=r"takes 17 tokens, and data\.seq_len=12"):
        Mixture(config.data, config.model.vision).check_length(12)
