"""Keys and values of the tokens that generation has already seen."""

from torch import Tensor


class LayerCache:
    """One layer's keys and values. Its room doubles when it is full, so memory follows what has been generated."""

    def __init__(self) -> None:
        self.length = 0
        self._stores: list[Tensor] = []

    def extend(self, k_BTGC: Tensor, v_BTGC: Tensor) -> tuple[Tensor, Tensor]:
        """Append, and return everything so far."""
        start, self.length = self.length, self.length + k_BTGC.shape[1]
        if not self._stores or self.length > self._stores[0].shape[1]:
            batch, _, num_groups, width = k_BTGC.shape
            larger = [k_BTGC.new_empty(batch, num_groups, 2 * self.length, width).transpose(1, 2) for _ in range(2)]
            for new, old in zip(larger, self._stores, strict=False):
                new[:, :start] = old[:, :start]
            self._stores = larger
        keys, values = (store[:, : self.length] for store in self._stores)
        keys[:, start:], values[:, start:] = k_BTGC, v_BTGC
        return keys, values


Cache = dict[str, LayerCache]  # under the layers' names
