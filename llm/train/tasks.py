"""Tasks during training. Each rank gets a whole copy of the model, so that no engine or layout needs to know of them.

Rank 0 runs the harness, and shares out its batches.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from llm.config.schema import RunConfig
from llm.errors import UserError
from llm.infer.jobs import Job
from llm.infer.language_model import LanguageModel
from llm.infer.likelihood import batch_tokens
from llm.infer.tasks import Tasks
from llm.interop.prompts import as_in_shards
from llm.kernels import attention
from llm.model.decoder import Decoder, Kernels
from llm.parallel.device import describe_device
from llm.parallel.pieces import box_slices
from llm.parallel.world import World
from llm.plan.counts import total_params
from llm.plan.memory import GIB, USABLE, estimate_memory
from llm.train.setup import Run

log = logging.getLogger(__name__)

PREFIX = "tasks/"


class _GaveUp(UserError):
    """A signal has come."""


class TaskScorer:
    """Every rank makes the same calls."""

    def __init__(self, config: RunConfig, world: World) -> None:
        self._config = config
        world.joined(config.parallel.timeout_minutes).on_main(self._load)

    def _load(self) -> None:
        self._tasks = Tasks(self._config.eval.tasks, self._config.eval.task_items)

    def check_room(self, run: Run) -> None:
        device, size = describe_device(run.world.device), total_params(run.config.model) * _dtype(run).itemsize / GIB
        memory = estimate_memory(run.config, device, run.world.size)
        if run.world.size > 1 and size > (free := USABLE * device.memory_gib - memory.state - memory.working):
            raise UserError(
                f"eval.tasks needs a whole copy of the model on each rank, {size:,.1f} GiB, and training leaves "
                f"{max(free, 0):,.1f} GiB. Remove it, and run `llm eval --tasks` on the checkpoints."
            )

    def score(self, run: Run, give_up: Callable[[], bool]) -> dict[str, float] | None:
        """None once `give_up` holds on any rank. A task that fails does not end the run."""
        world, lm = run.world, _whole_model(run)

        def work(job: Job, batches: Sequence[Any]) -> list[Any]:
            def answer(batch: Any) -> Any:
                if give_up():
                    raise _GaveUp
                try:
                    return job(lm, batch)
                except Exception as error:  # such as too little memory; the other ranks must learn of it
                    raise UserError(f"{type(error).__name__}: {error}") from None

            answers = []
            for start in range(0, len(batches), world.size):  # in rounds, so that no rank waits for long
                own = batches[start : start + world.size][world.rank :][:1]
                answers += world.together(lambda own=own: [answer(batch) for batch in own])  # type: ignore[misc]
            return [result for part in answers for result in part]

        def lead() -> dict[str, float]:
            from llm.infer.harness import Backend

            def compute(job: Job, batches: Sequence[Any]) -> list[Any]:
                return work(*world.broadcast((job, batches)))

            try:
                backend = Backend(lm.tokenizer, run.config.data.seq_len, batch_tokens(world.device), compute)
                scores = self._tasks.score(backend)
            except UserError:
                world.broadcast(None)
                raise
            world.broadcast(None)
            return {f"{PREFIX}{task}/{name}": score for task, own in scores.items() for name, score in own.items()}

        def follow() -> dict[str, float]:
            while order := world.broadcast(None):
                with suppress(UserError):  # rank 0 has it too
                    work(*order)
            return {}

        try:
            return world.together(lead if world.is_main else follow)[0]
        except _GaveUp:
            return None
        except UserError as error:
            log.warning("Training goes on without this step's tasks. %s", error)
            return {}


def _dtype(run: Run) -> torch.dtype:
    return torch.bfloat16 if run.engine.dtype == torch.bfloat16 else torch.float32


def _whole_model(run: Run) -> LanguageModel:
    world, pieces, working = run.world, run.engine.weights.pieces(), run.engine.weights.working()
    with torch.device("meta"):
        model = Decoder(run.config.model, Kernels(attention.fused)).requires_grad_(False)
    weights = {}
    for name, param in model.named_parameters():
        if world.size == 1:  # the run's own tensors serve, where they are of the right kind
            own = working[name] if name in working and run.engine.dtype == _dtype(run) else pieces[name].local
            weights[name] = own.detach().view(param.shape).to(world.device, _dtype(run))
            continue
        whole = torch.zeros(param.shape, dtype=_dtype(run), device=world.device)
        for offset, box in pieces[name].boxes() if name in pieces and not pieces[name].is_copy else ():
            whole[box_slices(offset, box.shape)].copy_(box.detach())
        weights[name] = world.sum(whole)
    model.load_state_dict(weights, assign=True)
    return LanguageModel(model, as_in_shards(run.data.tokenizer))
