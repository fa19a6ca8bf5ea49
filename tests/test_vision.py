"""The image tower and the reading of pictures, each on its own."""

import io
import json
import struct
import sys
from itertools import product

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import llm
from llm.config.load import load_config
from llm.config.schema import VisionConfig
from llm.data.images import image_ids, markers, open_image, tile_grid, tiles
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import write_json
from llm.interop.hf import export_hf
from llm.interop.names import Naming
from llm.interop.settings import hf_config
from llm.interop.stored import open_model
from llm.interop.vision import processor_files, read_vision, with_vision
from llm.model.init import initialize
from llm.model.roles import layer_of, role_of
from llm.model.vision import Vision, normalize
from llm.plan.counts import encoder_params, total_params, vision_flops_per_tile, vision_params
from llm.plan.shapes import resolve_model
from llm.train.loop import train
from tests.support import CPU, resolved
from tests.test_export import run_python_of

TOWER = {"dim": 24, "num_layers": 2, "num_heads": 2, "adapter_dim": 40, "tile_size": 18, "patch_size": 3}
TOWER |= {"max_tiles": 6, "rope_theta": 50.0}
VISION = VisionConfig(**TOWER)


def model_config(**changes):
    return resolved({"model.vision": TOWER | changes}).model


def random_tower(**changes):
    torch.manual_seed(0)
    tower = Vision(model_config(**changes))
    for name, param in tower.named_parameters():
        torch.nn.init.normal_(param, *((1, 0.3) if "norm.weight" in name else (0, 0.2)))
    return tower


def random_tiles(count):
    return torch.randint(256, (count, 3, 18, 18), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


def noise(height, width):
    return Image.fromarray(np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_the_tower_equals_transformers(tokenizer):
    from transformers import Llama4Config, Llama4ForConditionalGeneration

    ours, pixels = random_tower(), random_tiles(5)
    fields = with_vision(hf_config(model_config(), 64), VISION, tokenizer)
    theirs = Llama4ForConditionalGeneration(Llama4Config.from_dict(fields)).eval()
    weights = {}
    for name, param in ours.named_parameters("vision"):
        naming = Naming("llama4", model_config())
        weights[naming.name(name)] = naming.theirs(name, param)
    missing, unexpected = theirs.load_state_dict(weights, strict=False)
    assert not unexpected and all(name.startswith("language_model.") for name in missing)
    expected = theirs.multi_modal_projector(theirs.vision_model(normalize(pixels).float()).last_hidden_state)
    assert expected.shape == (5, 9, 48) and expected.std() > 0.5
    assert_close(ours(pixels), expected, rtol=0, atol=1e-4)
    assert read_vision(theirs.config.to_dict(), *processor_files(VISION).values()) == VISION


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [(0, "intermediate_size", 50), (0, "pixel_shuffle_ratio", 0.25), (1, "patch_size", 9), (2, "image_std", [1] * 3)],
)
def test_another_tower_or_processor_is_refused(tokenizer, file, key, value):
    files = [with_vision({}, VISION, tokenizer)["vision_config"], *processor_files(VISION).values()]
    files[file][key] = value
    with pytest.raises(UserError, match=key):
        read_vision({"vision_config": files[0]}, *files[1:])


def test_scout_with_vision_has_its_published_size():
    tower = ["model.vision.dim=1408", "model.vision.num_layers=34", "model.vision.num_heads=16"]
    model = resolve_model(load_config("llama4-scout", ["out=x", "data.path=x", *tower]).model, 202048)
    with torch.device("meta"):
        built = Vision(model)
    assert total_params(model) == 108_641_793_536
    assert sum(param.numel() for param in built.parameters()) == vision_params(model)
    assert sum(param.numel() for param in built.encoder.parameters()) == encoder_params(model)
    assert not list(built.buffers())


@pytest.mark.parametrize("frozen", [False, True])
def test_what_learns_and_what_it_costs(frozen):
    tower, config = random_tower(frozen=frozen), model_config(frozen=frozen)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        tower(random_tiles(1)).sum().backward()
    # The first matmul that learns needs no gradient for its input.
    spared = 2 * 9 * tower.adapter_in.weight.numel() if frozen else 2 * 36 * tower.encoder.patches.weight.numel()
    assert counter.get_total_flops() == vision_flops_per_tile(config) - spared
    for name, param in tower.named_parameters("vision"):
        assert (param.grad is None) == (frozen and "encoder" in name)


def test_bf16_follows_fp32():
    tower, pixels = random_tower(), random_tiles(3)
    exact = tower(pixels)
    assert (tower.bfloat16()(pixels) - exact).norm() < 0.03 * exact.norm()


def test_without_tiles_every_gradient_is_zero():
    tower = random_tower().bfloat16()
    out = tower(random_tiles(0))
    out.sum().backward()
    assert out.shape == (0, 9, 48) and out.dtype == torch.bfloat16
    assert not any(param.grad.any() for param in tower.parameters())


def test_initial_weights_do_not_depend_on_the_pieces():
    config = model_config()
    tower = Vision(config)
    for name, param in tower.named_parameters("vision"):
        initialize(name, param.shape[-1], (0,) * param.ndim, param, config, 0)
        piece = torch.empty_like(param[5:])
        initialize(name, param.shape[-1], (5, 0)[: param.ndim], piece, config, 0)
        assert torch.equal(piece, param[5:])
        assert param.any() != name.endswith(".bias")
        assert (role_of(name, False) == "matrix") == (param.ndim == 2 and "embedding" not in name)  # Muon takes these
        assert layer_of(name) == (".1." in name)
    assert 0.1 < tower(random_tiles(4)).std() < 1  # the text's embeddings start at 1


@pytest.mark.parametrize("change", [{"dim": 26}, {"num_heads": 4}, {"tile_size": 15}, {"patch_size": 4}])
def test_an_impossible_tower_is_refused_by_name(change):
    [(key, value)] = change.items()
    with pytest.raises(UserError, match=f"model.vision.{key}={value}"):
        model_config(**change)


def test_heads_and_adapter_follow_from_the_widths():
    vision = model_config(dim=192, num_heads="auto", adapter_dim="auto").vision
    assert (vision.num_heads, vision.adapter_dim) == (3, 48)


@pytest.mark.parametrize(
    ("size", "grid", "filled"),
    [
        ((5, 7), (1, 1), (12, 18)),
        ((18, 18), (1, 1), (18, 18)),
        ((19, 40), (2, 3), (19, 40)),
        ((301, 97), (4, 1), (55, 18)),
        ((1, 500), (1, 6), (1, 108)),
    ],
)
def test_tiles_hold_the_resized_image_and_its_thumbnail(size, grid, filled):
    def resized(size):  # what torchvision calls
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        return F.interpolate(pixels, size, mode="bilinear", antialias=True)[0]

    image = noise(*size)
    canvas = F.pad(resized(filled), (0, 18 * grid[1] - filled[1], 0, 18 * grid[0] - filled[0]))
    expected = [tile for row in canvas.split(18, 1) for tile in row.split(18, 2)]
    expected += [resized((18, 18))] if grid != (1, 1) else []
    assert tile_grid(size, VISION) == grid
    assert np.array_equal(tiles(image, VISION), torch.stack(expected))


@given(st.integers(1, 150), st.integers(1, 150))
def test_an_image_has_a_patch_token_for_each_vector(tokenizer, height, width):
    grid = tile_grid((height, width), VISION)
    ids, count = image_ids(grid, VISION, tokenizer), len(tiles(noise(height, width), VISION))
    assert count <= VISION.max_tiles + 1
    assert ids.count(markers(tokenizer).patch) == 9 * count and len(ids) == 10 * count + 2


def test_the_tokens_of_a_grid(tokenizer):
    tile = "<|patch|>" * 9
    row = f"{tile}<|tile_x_separator|>{tile}<|tile_y_separator|>"
    for grid, rows in (((1, 1), ""), ((3, 2), 3 * row)):
        text = tokenizer.backend.decode(image_ids(grid, VISION, tokenizer), skip_special_tokens=False)
        assert text == f"<|image_start|>{rows}<|image|>{tile}<|image_end|>"
    with pytest.raises(UserError, match="image_start"):
        image_ids((1, 1), VISION, Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})), "a"))


@pytest.fixture
def torchvision():
    """Only its Python is used, so any build serves: the two operators are never called."""
    if "torchvision" not in sys.modules and torch.__version__.endswith("+cpu"):
        for name in ("nms", "qnms"):
            if not hasattr(torch.ops.torchvision, name):
                torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
    pytest.importorskip("torchvision")


@pytest.mark.peer
def test_the_model_card_captions_a_picture_as_we_do(torchvision, run, tmp_path, monkeypatch, capsys):
    train(run({"model.vision": TOWER, "train.steps": 1, "log.sample_tokens": 0}), CPU)
    export_hf(open_model(tmp_path / "run"), tmp_path / "hf", torch.float32)
    monkeypatch.chdir(tmp_path / "hf")
    noise(30, 50).save("picture.png")
    expected = llm.load(".", "fp32", "cpu").generate("", images=["picture.png"], temperature=0, max_tokens=50)
    capsys.readouterr()
    run_python_of(tmp_path / "hf" / "README.md")
    assert expected and capsys.readouterr().out == expected + "\n"


@pytest.mark.peer
def test_the_exported_processor_yields_our_tokens_and_pixels(torchvision, tokenizer, tmp_path):
    from transformers import AutoProcessor

    tokenizer.save(tmp_path)
    for name, fields in processor_files(VISION).items():
        write_json(tmp_path / name, fields)
    write_json(tmp_path / "config.json", fields := with_vision(hf_config(model_config(), 64), VISION, tokenizer))
    processor = AutoProcessor.from_pretrained(tmp_path)
    for size in product((1, 5, 17, 18, 19, 36, 37, 55, 108, 211, 997), repeat=2):
        image = noise(*size)
        theirs = processor(images=[image], text="<|image|>A river.", return_tensors="pt")
        ids = image_ids(tile_grid(size, VISION), VISION, tokenizer)
        assert theirs["input_ids"][0].tolist() == [*tokenizer.opening, *ids, *tokenizer.encode("A river.")]
        assert torch.equal(theirs["pixel_values"], normalize(torch.from_numpy(tiles(image, VISION))))
    assert read_vision(fields, json.loads(processor.to_json_string()), {}) == VISION


def palette():
    image = Image.new("P", (6, 4), 1)
    image.putpalette([0, 0, 0, 200, 30, 10])
    return image


def profile_of_one_grey():
    """A CMYK profile by which every mixture is grey, but for black from all four inks."""
    matrix = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    ramp, colours = bytes(range(256)), bytes([128, 128, 128] * 15 + [0, 128, 128])
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * ramp + colours + 3 * ramp
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("1", (6, 4), 1), "PNG", {}, (255, 255, 255)),
        (Image.new("L", (6, 4), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("I;16", (6, 4), 90 * 257), "PNG", {}, (90, 90, 90)),
        (Image.new("I;16", (6, 4), 90 * 257), "PPM", {}, (90, 90, 90)),
        (Image.new("I;16", (6, 4), 900), "PNG", {"transparency": 900}, (255, 255, 255)),
        (Image.new("F", (6, 4), 0.2), "TIFF", {}, (51, 51, 51)),
        (palette(), "GIF", {}, (200, 30, 10)),
        (palette(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (Image.new("CMYK", (6, 4), (255, 0, 0, 0)), "JPEG", {}, (0, 255, 255)),
        (Image.new("CMYK", (6, 4), (255, 0, 0, 0)), "JPEG", {"icc_profile": b"broken"}, (0, 255, 255)),
        (Image.new("CMYK", (6, 4), (255, 0, 0, 0)), "JPEG", {"icc_profile": profile_of_one_grey()}, (119, 119, 119)),
        (Image.new("RGBA", (6, 4), (255, 0, 0, 128)), "WEBP", {"lossless": True}, (255, 127, 127)),
        (Image.new("LA", (6, 4), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGB", (6, 4), (1, 2, 3)), "PNG", {"exif": b"Exif\0\0broken"}, (1, 2, 3)),
    ],
)
def test_a_picture_has_the_colour_that_a_viewer_shows(image, kind, options, colour):
    shown = open_image(encoded(image, kind, **options), "picture")
    assert (shown.mode, shown.size) == ("RGB", (6, 4))
    assert shown.getpixel((3, 2)) == pytest.approx(colour, abs=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_upright(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = encoded(noise(5, 9), kind, exif=exif)
        shown = np.asarray(open_image(data, "picture"))
        assert shown.shape[:2] == ((9, 5) if 5 <= orientation <= 8 else (5, 9))
        assert np.array_equal(shown, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP"])
def test_a_cut_off_picture_does_not_open(kind):
    data = encoded(noise(60, 70), kind)
    with pytest.raises(UserError, match="a/b is corrupt or cut off"):
        open_image(data[:-500], "a/b")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "problem"),
    [(b"", "is corrupt"), (b"<html>", "is corrupt"), (encoded(noise(4, 4), "EPS"), "is corrupt, or is none of")]
    + [(b"P5 %d 9000 255 " % width, "has more than 80,000,000 pixels") for width in (9000, 12000, 90000)],
    ids=["empty", "text", "postscript", "large", "larger", "huge"],
)
def test_what_is_no_picture_or_too_large_is_named(data, problem):
    with pytest.raises(UserError, match=f"a/b {problem}"):
        open_image(data, "a/b")
