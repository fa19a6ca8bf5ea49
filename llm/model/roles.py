"""What each parameter is for. Initialisation and the optimizer both go by this, never by a shard's shape."""

from typing import Literal

from llm.config.schema import RunConfig

Role = Literal["embedding", "head", "gain", "router", "matrix", "expert"]


def layer_of(name: str) -> int:
    """The number of a parameter's block, in the decoder or in the image encoder. Outside the blocks it is 0."""
    return int(name.partition("layers.")[2].partition(".")[0] or 0)


def is_expert(name: str) -> bool:
    """Of the routed ones. The shared expert is a plain SwiGLU."""
    return ".experts." in name


def is_frozen(name: str, config: RunConfig) -> bool:
    """A run without images leaves the whole tower alone, which weight decay would wear down."""
    if not (vision := config.model.vision):
        return False
    if not config.data.image_share:
        return name.startswith("vision.")
    return vision.frozen and name.startswith("vision.encoder.")


def role_of(name: str, tied: bool) -> Role:
    if name == "embedding.weight":
        return "head" if tied else "embedding"  # as a head, it must give small logits
    if name == "head.weight":
        return "head"
    if name.endswith("_embedding"):  # the image encoder's class token and positions
        return "embedding"
    if name.endswith(("norm.weight", ".bias")):
        return "gain"
    if is_expert(name):
        return "expert"
    return "router" if name.endswith("router.weight") else "matrix"
