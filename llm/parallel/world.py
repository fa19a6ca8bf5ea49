"""The processes of a job, and the device of each."""

import ctypes
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from llm.errors import UserError
from llm.machine import own_cores

# By precision: the type of activations and working weights. FP8 is only inside some matmuls.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    timeout: timedelta = timedelta(minutes=10)
    simulated: bool = False  # a dry run: a CPU's tensors without values stand for those of a GPU

    @classmethod
    def detect(cls) -> "World":
        """Read the launcher's variables. Nothing is connected yet, so that a bad config fails at once."""
        if "RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            raise UserError("srun's tasks would each work alone. Start torchrun on each node, as launch/slurm.sh does.")
        device = torch.device("cpu")
        if count := torch.cuda.device_count():  # unlike `is_available`, it also sees GPUs whose driver is too old
            index = int(os.environ.get("LOCAL_RANK", 0))
            if (wanted := int(os.environ.get("LOCAL_WORLD_SIZE", index + 1))) > count:
                raise UserError(f"This node runs {wanted} ranks on {count} GPU(s). Use --nproc-per-node {count}.")
            _start_gpu(device := torch.device("cuda", index))
        else:
            keep_freed_memory()
        return cls(device, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def kind(self) -> str:
        """The type of device that kernels and sizes are chosen for."""
        return "cuda" if self.simulated else self.device.type

    def joined(self, timeout_minutes: float) -> "World":
        """Connected, and waiting this long at most for any other rank."""
        world = replace(self, timeout=timedelta(minutes=timeout_minutes))
        world.connect()
        return world

    def connect(self, even_alone: bool = False) -> None:
        if (self.size > 1 or even_alone) and not dist.is_initialized():
            on_gpu = self.device.type == "cuda"
            backend, device = ("nccl", self.device) if on_gpu else ("gloo", None)
            store = dist.HashStore() if self.size == 1 else self._fresh_store()
            dist.init_process_group(
                backend, timeout=self.timeout, world_size=self.size, rank=self.rank, store=store, device_id=device
            )

    def _fresh_store(self) -> dist.Store:
        """torchrun keeps one store across restarts, where ranks would find the addresses of their dead predecessors.

        So rank 0 names each attempt, and the others wait for a name that their rank has not yet answered to.
        """
        store, *_ = next(dist.rendezvous("env://", self.rank, self.size, timeout=self.timeout))
        if self.is_main:
            store.set("llm/attempt", secrets.token_hex(8))
        deadline = time.monotonic() + self.timeout.total_seconds()
        while store.add(f"llm/{(attempt := store.get('llm/attempt').decode())}/{self.rank}", 1) > 1:
            if time.monotonic() > deadline:
                raise dist.DistError("rank 0 did not start")
            time.sleep(0.1)
        return dist.PrefixStore(f"llm/{attempt}/groups", store)

    def use_own_cores(self) -> None:
        """torchrun leaves each rank one thread, too few for a host that updates the weights."""
        if self.device.type == "cuda" and torch.get_num_threads() == 1:
            torch.set_num_threads(own_cores())

    def limit_waiting(self, group: dist.ProcessGroup) -> None:
        """A group does not inherit the timeout of the job."""
        if not self.simulated:
            group.set_timeout(self.timeout)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It is also a barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def from_main(self, number: float) -> float:
        """Rank 0's number, so that all ranks take the same decision from a clock."""
        if self.size == 1:
            return number
        return self.sum(torch.tensor(number * self.is_main, dtype=torch.float64, device=self.device)).item()

    def count(self, flag: bool) -> int:
        """On how many ranks it is set."""
        return int(flag if self.size == 1 else self.sum(torch.tensor(int(flag), device=self.device)))

    def on_main(self, action: Callable[[], T]) -> T:
        """Rank 0 acts, and all ranks get its result or its error."""
        return self.together(lambda: action() if self.is_main else None)[0]  # type: ignore[return-value]

    def together(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. A mistake or a disk's error on any rank is raised on all."""
        try:
            outcome: Any = action()
        except (UserError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            raise errors[0]
        return outcomes

    @contextmanager
    def explaining_losses(self) -> Iterator[None]:
        """When another rank dies or hangs, end with one line. NCCL's watchdog may end the process before that."""
        try:
            yield
        except RuntimeError as error:
            cause = error.__cause__ or error  # a pipeline wraps it
            if self.size == 1 or not (isinstance(cause, dist.DistError) or "/gloo/" in str(cause)):
                raise
            reason = re.sub(r"^\[.*?\] ", "", str(cause)).splitlines()[0].partition(". This is typically")[0]
            if detail := str(cause).partition("Last error:")[2].strip():  # only here does NCCL say what failed
                reason += f": {detail.splitlines()[0]}"
            raise UserError(
                f"Rank {self.rank} lost contact with another rank ({reason.rstrip('.')}). "
                "Run the same command again to resume from the last checkpoint."
            ) from None

    def leave(self) -> None:
        """End a job of several ranks. Interpreter shutdown races with the collectives' threads and can abort."""
        if dist.is_initialized():
            self.gather(None)
            dist.destroy_process_group()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)


def _start_gpu(device: torch.device) -> None:
    """A build of torch may have no kernels for this GPU, which only shows when one is launched."""
    try:
        torch.cuda.set_device(device)
        torch.ones((), device=device)
    except RuntimeError as error:
        reason = re.split(r"\. |\n", str(error))[0]
        raise UserError(
            f"torch {torch.__version__} cannot use GPU {device.index}: {reason}. Install a build of torch that suits "
            "this GPU and its driver, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        ) from None


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as a GPU's allocator does. By default each costs a page fault every 4 KiB."""
    if mallopt := sys.platform == "linux" and getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_max = -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)
