"""Describing the device that this process runs on, in the planner's terms."""

import importlib.util
import os
import shutil
import sysconfig
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from llm.plan.hardware import Device, match_gpu
from llm.plan.memory import GIB


@cache
def describe_device(device: torch.device) -> Device:
    """A GPU in the table has its datasheet's peak. Anything else is measured."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        memory_gib, has_bf16 = properties.total_memory / GIB, supports(device, "bf16")
        if gpu := match_gpu(properties.name):
            return replace(gpu, memory_gib=memory_gib)
        tflops = _measure_tflops(device, torch.bfloat16 if has_bf16 else torch.float16, 8192)
        return Device(properties.name, tflops, memory_gib, has_bf16)
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB
    tflops = _measure_tflops(device, torch.bfloat16 if has_bf16 else torch.float32, 1024)
    return Device("cpu", tflops, memory_gib / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), has_bf16, is_gpu=False)


def supports(device: torch.device, precision: str) -> bool:
    """A CPU emulates any precision, however slowly."""
    needed = {"bf16": (8, 0), "fp8": (8, 9)}.get(precision, (0, 0))
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= needed


def missing_compiler(device: torch.device) -> str | None:
    """What `torch.compile` needs here and does not have."""
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "a GPU of compute capability 7.0 or later"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev)"
    variable, names = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++",))
    names = (os.environ[variable],) if variable in os.environ else names
    return None if any(map(shutil.which, names)) else names[0]


def _measure_tflops(device: torch.device, dtype: torch.dtype, size: int) -> float:
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(dtype)
    seconds = []
    for _ in range(12):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e12
