"""A prompt with images, laid out as training's documents are."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
import torch
from torch import Tensor

from llm.data import images
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import user_path
from llm.model.decoder import Decoder
from llm.prep.pictures import Picture, interleave

Paths = Sequence[str | PathLike[str]]


@torch.no_grad()
def embed_prompt(model: Decoder, tokenizer: Tokenizer, text: str, paths: Paths) -> tuple[list[int], Tensor]:
    """Its ids, and their embeddings with the images in them."""
    if not (vision := model.config.vision):
        raise UserError("This model has no model.vision, so it cannot read images.")
    ids, tiles = tokenizer.encode_prompt(""), []
    for part in interleave(text, [Picture(str(path), user_path(path).read_bytes) for path in paths]):
        if isinstance(part, str):
            ids += tokenizer.encode(part)
            continue
        try:
            image = images.open_image(part.read(), part.name)
        except OSError as error:
            raise UserError(f"{part.name} cannot be read: {error.strerror}.") from None
        ids += images.image_ids(images.tile_grid((image.height, image.width), vision), vision, tokenizer)
        tiles.append(images.tiles(image, vision))
    arrays = np.array([ids]), np.concatenate(tiles), np.flatnonzero(np.array(ids) == images.markers(tokenizer).patch)
    return ids, model.embed(*(torch.from_numpy(array).to(model.norm.weight.device) for array in arrays))[0]
