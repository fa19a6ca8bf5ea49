"""What the planner knows about a device."""

import re
from dataclasses import dataclass

from llm.errors import UserError


@dataclass(frozen=True)
class Device:
    name: str
    tflops: float  # dense 16-bit matmul peak, without sparsity; measured, for a device outside the table
    memory_gib: float
    has_bf16: bool = True
    dollars_per_hour: float | None = None
    is_gpu: bool = True


# Datasheet figures. Memory is what the driver reports, a little under the size in the name.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Device("b200", 2250, 178),
        Device("h200", 989, 139),
        Device("h100", 989, 79, dollars_per_hour=3.0),
        Device("h100-pcie", 756, 79),
        Device("a100", 312, 79, dollars_per_hour=1.5),
        Device("a100-40gb", 312, 39),
        Device("l40s", 362, 44),
        Device("mi300x", 1307, 191),
        Device("rtx5090", 209.5, 31),
        Device("rtx4090", 165.2, 23),
        Device("v100", 125, 15, has_bf16=False),
        Device("t4", 65, 14, has_bf16=False),
    )
}


def match_gpu(name: str) -> Device | None:
    """The entry for a name as a user or a driver spells it, such as `H100` or `NVIDIA A100-SXM4-40GB`."""
    words = set(re.findall(r"[a-z0-9]+", re.sub(r"rtx[ _-]", "rtx", name.lower())))
    if words & {"nvl", "mig", "laptop", "d"}:  # cut-down parts with peaks of their own
        return None
    matches = [key for key in GPUS if set(key.split("-")) <= words]
    return GPUS[max(matches, key=len)] if matches else None


def find_gpu(name: str) -> Device:
    if gpu := match_gpu(name):
        return gpu
    raise UserError(f"--gpu {name} is not known. Choose from {', '.join(GPUS)}, or `local` to measure this computer.")
