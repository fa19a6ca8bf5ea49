"""What each parameter is for. Initialisation and the optimizer both go by this, never by a shard's shape."""

from typing import Literal

Role = Literal["embedding", "head", "gain", "router", "matrix", "expert"]


def layer_of(name: str) -> int:
    """For a parameter inside a block."""
    return int(name.split(".")[1])


def role_of(name: str, tied: bool) -> Role:
    if name == "embedding.weight":
        return "head" if tied else "embedding"  # as a head, it must give small logits
    if name == "head.weight":
        return "head"
    if name.endswith("norm.weight"):
        return "gain"
    if ".experts." in name:
        return "expert"
    return "router" if name.endswith("router.weight") else "matrix"
