"""What the planner knows about a device."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from llm.config.load import read_settings
from llm.errors import UserError

Amount = Annotated[float, Field(gt=0, lt=1e9)]


@dataclass(frozen=True)
class Device:
    __pydantic_config__ = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: str
    tflops: Amount  # dense 16-bit matmul peak, without sparsity; measured, for a device outside the table
    memory_gib: Amount
    has_bf16: bool = True
    memory_gbs: Amount = 1000
    link_gbs: Amount = 31  # to the other GPUs of its node, one way
    network_gbs: Amount = 3  # each GPU's share of its node's links to other nodes
    per_node: Annotated[int, Field(ge=1)] = 8
    dollars_per_hour: Amount | None = None
    speed_factor: Amount = 1.0  # measured speed over the modelled one
    is_gpu: bool = True


# Datasheet figures. Memory is what the driver reports, a little under the size in the name. The network is that of
# the maker's own servers for GPUs with fast links, and a guess for the others.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Device("b200", 2250, 178, True, 8000, 900, 50),
        Device("h200", 989, 139, True, 4800, 450, 50),
        Device("h100", 989, 79, True, 3350, 450, 50, dollars_per_hour=3.0),
        Device("h100-pcie", 756, 79, True, 2000, 63),
        Device("a100", 312, 79, True, 2000, 300, 25, dollars_per_hour=1.5),
        Device("a100-40gb", 312, 39, True, 1555, 300, 25),
        Device("l40s", 362, 44, True, 864),
        Device("mi300x", 1307, 191, True, 5300, 448, 50),
        Device("rtx5090", 209.5, 31, True, 1792, 63),
        Device("rtx4090", 165.2, 23, True, 1008),
        Device("v100", 125, 15, False, 900, 150),
        Device("t4", 65, 14, False, 320, 16),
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
    """By its name, or from a YAML file of its fields. There, `like` names an entry that gives the others."""
    if name.endswith((".yaml", ".yml", ".json")):
        return _read_gpu(Path(name))
    if gpu := match_gpu(name):
        return gpu
    raise UserError(
        f"--gpu {name} is not known. Choose from {', '.join(GPUS)}, `local` to measure this computer, or a YAML file."
    )


def _read_gpu(path: Path) -> Device:
    fields = read_settings(path, "tflops: 500")
    like = fields.pop("like", None)
    if like is not None and not match_gpu(str(like)):
        raise UserError(f"{path}: like={like} is not known. Choose from {', '.join(GPUS)}.")
    base = asdict(gpu) if (gpu := match_gpu(str(like))) else {}
    try:
        return TypeAdapter(Device).validate_python(base | {"name": path.stem} | fields)
    except ValidationError as error:
        problems = "; ".join(f"{e['loc'][0]}: {e['msg'].lower()}" for e in error.errors())
        raise UserError(f"{path}: {problems}. docs/planner.md lists the fields.") from None
