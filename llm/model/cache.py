"""Keys and values of the tokens that generation has already seen.

A token's slot is its position in its chunk, and it sees the slots up to its own. So a chunked layer keeps only the live
chunk, and rows of unequal length need no padding.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from llm.config.schema import ModelConfig

MIN_ROOM = 256


class Window(NamedTuple):
    """Where new tokens go in one kind of layer, and what they see."""

    rows_B1: Tensor
    slots_BT: Tensor
    num_keys: int | None  # None is the whole room
    bias_B1QS: Tensor | None  # a row for each token and each query head of a group; None if all see every key


class LayerCache(NamedTuple):
    keys_BGSC: Tensor
    values_BGSC: Tensor

    def attend(self, q_BTHC: Tensor, k_BTGC: Tensor, v_BTGC: Tensor, window: Window) -> Tensor:
        """Store the new keys and values, and attend to all that are live."""
        (keys, values), (rows_B1, slots_BT, num_keys, bias) = self, window
        keys[rows_B1, :, slots_BT], values[rows_B1, :, slots_BT] = k_BTGC, v_BTGC
        batch, length, num_groups, width = k_BTGC.shape
        # The query heads that share a key head become extra rows, so that its keys are read once.
        q_BGQC = (q_BTHC.transpose(1, 2) if length > 1 else q_BTHC).reshape(batch, num_groups, -1, width)
        if num_keys:
            keys, values = keys.narrow(2, 0, num_keys), values.narrow(2, 0, num_keys)
        out_BGQC = F.scaled_dot_product_attention(q_BGQC, keys, values, bias)
        if length == 1:
            return out_BGQC.reshape(batch, 1, -1, width)
        return out_BGQC.reshape(batch, -1, length, width).transpose(1, 2)


@dataclass
class Cache:
    config: ModelConfig
    layers: dict[str, LayerCache]  # under the layers' names
    static: bool = False  # no shape depends on a position, as a compiler and a CUDA graph require
    room: int = 0  # for tokens in each row; a chunked layer needs no more than its chunk

    @classmethod
    def empty(cls, config: ModelConfig, num_rows: int, like: Tensor) -> Self:
        nothing = like.new_empty(num_rows, config.num_kv_heads, 0, config.head_dim)
        return cls(config, {str(layer): LayerCache(nothing, nothing) for layer in range(config.num_layers)})

    def reserve(self, length: int) -> bool:
        """Make room for rows of this length, and say whether anything moved. Room doubles, so that is rare."""
        if length <= self.room:
            return False
        self.room, moved = max(MIN_ROOM, 1 << (length - 1).bit_length()), False
        for name, layer in self.layers.items():
            chunk = self.config.attention_chunk if self.config.uses_rope(int(name)) else None
            if (missing := min(self.room, chunk or self.room) - layer.keys_BGSC.shape[2]) > 0:
                self.layers[name], moved = LayerCache(*(F.pad(x, (0, 0, 0, missing)) for x in layer)), True
        return moved

    def row(self, index: int) -> Self:
        """A view of one row."""
        layers = {name: LayerCache(*(x[index : index + 1] for x in layer)) for name, layer in self.layers.items()}
        return replace(self, layers=layers, static=False)

    def reorder(self, sources_B: Tensor, length: int) -> None:
        """Give each row the contents of its source, in place."""
        for layer in self.layers.values():
            for store in layer:
                store[:, :, :length] = store[:, :, :length].index_select(0, sources_B)

    def window(self, chunk: int | None, positions_BT: Tensor) -> Window:
        """The positions of a row must lie within one chunk."""
        rows_B1 = torch.arange(len(positions_BT), device=positions_BT.device)[:, None]
        slots_BT = positions_BT % chunk if chunk else positions_BT
        if self.static:
            num_keys = min(self.room, chunk or self.room)
        else:
            fewest, num_keys = (int(slot) + 1 for slot in slots_BT.aminmax())
            if fewest == num_keys:
                return Window(rows_B1, slots_BT, num_keys, None)
        last_B1Q1 = slots_BT.repeat(1, self.config.num_heads // self.config.num_kv_heads)[:, None, :, None]
        hidden = torch.arange(num_keys, device=slots_BT.device) > last_B1Q1
        bias = torch.where(hidden, -torch.inf, 0).type_as(self.layers["0"].keys_BGSC)
        return Window(rows_B1, slots_BT, None if self.static else num_keys, bias)
