"""From an image file to Llama 4's tiles and tokens, equal to those of transformers' processor.

A size is (height, width), and a grid is (rows, columns) of tiles.
"""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from llm.config.schema import VisionConfig
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

MAX_PIXELS = 80_000_000
# Not all that Pillow knows: for some formats it would start another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Markers(NamedTuple):
    """The ids of the special tokens `<|image_start|>` and so on."""

    image_start: int
    image_end: int
    tile_x_separator: int
    tile_y_separator: int
    image: int
    patch: int  # stands for one of the encoder's vectors


@lru_cache(maxsize=4)
def markers(tokenizer: Tokenizer) -> Markers:
    special = {token.content: i for i, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special}
    names = [f"<|{name}|>" for name in Markers._fields]
    if missing := [name for name in names if name not in special]:
        raise UserError(
            f"Images need the special tokens {', '.join(missing)}, which this tokenizer lacks. "
            "Use Llama 4's, or one from `llm tokenizer`."
        )
    return Markers(*(special[name] for name in names))


def open_image(data: bytes, name: str) -> Image.Image:
    """As a viewer shows it: upright, in RGB and on white. Of an animation, the first frame."""
    Image.init()
    with _naming_failures(name):
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image: Image.Image = Image.open(io.BytesIO(data), formats=[kind for kind in FORMATS if kind in Image.OPEN])
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        orientation = _orientation(image)
        image.load()
        image = _in_rgb(image)
        return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def tile_grid(size: tuple[int, int], vision: VisionConfig) -> tuple[int, int]:
    """The grid that the image fills best without shrinking, or else the one that shrinks it least."""
    grids = _grids(vision.max_tiles)
    scales = ((grids * vision.tile_size).astype(np.float32) / np.array(size, np.float32)).min(axis=1)
    best = scales[scales >= 1].min() if scales.max() >= 1 else scales.max()
    rows, columns = grids[(scales == best).argmax()].tolist()
    return rows, columns


def tiles(image: Image.Image, vision: VisionConfig) -> np.ndarray:
    """Bytes, [tiles, 3, side, side]: the grid row by row, padded with black, and after several a thumbnail."""
    pixels, side = np.asarray(image), vision.tile_size
    height, width = image.height, image.width
    rows, columns = tile_grid((height, width), vision)
    # A small image is enlarged, but only until it fills one tile.
    high, wide = min(max(height, side), rows * side), min(max(width, side), columns * side)
    if wide / width < high / height:
        high = max(1, min(math.floor(height * (wide / width)), high))
    else:
        wide = max(1, min(math.floor(width * (high / height)), wide))
    canvas = np.zeros((rows * side, columns * side, 3), np.uint8)
    canvas[:high, :wide] = _resize(pixels, high, wide)
    cut = canvas.reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
    if len(cut) > 1:
        cut = np.concatenate([cut, _resize(pixels, side, side)[None]])
    return np.ascontiguousarray(cut.transpose(0, 3, 1, 2))


def image_ids(grid: tuple[int, int], vision: VisionConfig, tokenizer: Tokenizer) -> list[int]:
    """The tokens that stand for an image. The encoder's vectors replace its patch tokens, in order."""
    ids, (rows, columns) = markers(tokenizer), grid
    tile = [ids.patch] * vision.tokens_per_tile
    row = [*tile, ids.tile_x_separator] * (columns - 1) + [*tile, ids.tile_y_separator]
    return [ids.image_start, *(row * rows if rows * columns > 1 else []), ids.image, *tile, ids.image_end]


@contextmanager
def _naming_failures(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UserError(f"{name} has more than {MAX_PIXELS:,} pixels. Shrink it or leave it out.") from None
    except UnidentifiedImageError:
        raise UserError(f"{name} is corrupt, or is none of {', '.join(FORMATS)}. Replace it or leave it out.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UserError(f"{name} is corrupt or cut off: {error}. Replace it or leave it out.") from None


def _orientation(image: Image.Image) -> int:
    if image.format != "TIFF":  # which Pillow turns by itself
        with suppress(Exception):  # a viewer shows a picture whose EXIF is broken
            # PNG's own method would decode the whole picture, to look for EXIF behind it.
            if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _UPRIGHT:
                return int(orientation)
    return 1


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # deep greys, which `convert` would clip at 255
        values = np.asarray(image)
        grey = np.nan_to_num(values * np.float32(255 if image.mode == "F" else 1 / 257)).round().clip(0, 255)
        image = Image.fromarray(np.where(values == image.info.get("transparency", np.nan), 255, grey).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # without a usable profile, the plain formula serves
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@lru_cache
def _grids(max_tiles: int) -> np.ndarray:
    """Fewest tiles first."""
    grids = [(rows, columns) for rows in range(1, max_tiles + 1) for columns in range(1, max_tiles // rows + 1)]
    return np.array(sorted(grids, key=math.prod))


def _resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Antialiased and bilinear, in the integer arithmetic of torchvision. Pillow's rounds some values otherwise."""
    if width != pixels.shape[1]:
        pixels = _transposed(_resample(_transposed(pixels), width))
    return pixels if height == len(pixels) else _resample(pixels, height)


def _transposed(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).transpose(Image.Transpose.TRANSPOSE))  # faster than numpy's


def _resample(pixels: np.ndarray, height: int) -> np.ndarray:
    """Each new row is a sum of old ones under a triangle, with weights of 15 bits."""
    scale = len(pixels) / height
    reach = max(scale, 1.0)
    centres = scale * (np.arange(height)[:, None] + 0.5)
    rows = (centres - reach + 0.5).astype(int).clip(0) + np.arange(math.ceil(2 * reach))
    weights = (1 - abs((rows - centres + 0.5) * (1 / reach))).clip(0) * (rows < len(pixels))
    weights /= weights.cumsum(axis=1)[:, -1:]
    bits = next((bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 22)
    out = np.empty((height, *pixels.shape[1:]), np.uint8)
    weights, rows = (weights * 2**bits + 0.5).astype(np.int32), rows.clip(max=len(pixels) - 1)
    step = max(1, 2**18 // (rows.shape[1] * pixels[0].size))  # bands that fit the cache
    for band in (slice(start, start + step) for start in range(0, height, step)):
        sums = np.einsum("rk,rkwc->rwc", weights[band], pixels[rows[band]].astype(np.int32))
        out[band] = ((sums + (1 << bits - 1)) >> bits).clip(max=255)
    return out
