"""A micro-batch on the device."""

import torch
from torch import Tensor

from llm.data.batches import Batch

Inputs = dict[str, Tensor]  # under the names of `Batch`


def to_device(batch: Batch, device: torch.device) -> Inputs:
    tensors = {name: torch.from_numpy(array) for name, array in batch._asdict().items() if array is not None}
    if device.type != "cuda":
        return tensors
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in tensors.items()}
