"""From a config to a run that is ready for its next step. Every mistake is found here, before any work."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from llm.checkpoint.manifest import Checkpoint, Position, list_checkpoints
from llm.config.schema import RunConfig
from llm.data.shards import ShardSet
from llm.engine import build_engine
from llm.engine.base import Engine
from llm.errors import UserError
from llm.files import exclusive
from llm.parallel.device import describe_device, missing_compiler, supports
from llm.parallel.world import World
from llm.plan.counts import active_params, total_params
from llm.plan.hardware import GPUS
from llm.plan.recipe import Setting, resolve
from llm.plan.size import Plan
from llm.train.records import Records, check_run_folder
from llm.train.resume import check_same_data, resumed_config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    config: RunConfig
    world: World
    shards: ShardSet
    engine: Engine
    start: Position
    peak_flops: float | None  # of all ranks together; an unknown GPU has none, and so no MFU
    records: Records | None  # on rank 0


@contextmanager
def open_run(config: RunConfig, world: World) -> Iterator[Run]:
    out, shards = Path(config.out), ShardSet(Path(config.data.path))
    checkpoint = Checkpoint.find(out) if list_checkpoints(out) else None
    check_run_folder(out, resuming=checkpoint is not None)
    if checkpoint:
        check_same_data(shards, checkpoint)
        config = resumed_config(config, checkpoint)
    plan = _plan(config, shards, world)
    config, device = plan.config, plan.setting.device
    start = checkpoint.manifest.position if checkpoint else Position()
    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(exclusive(out))
        world = replace(world, timeout=timedelta(minutes=config.parallel.timeout_minutes))
        if world.size > 1:
            world.connect()
        if len(set(world.gather(start.step))) > 1:
            raise UserError(
                f"The ranks see different checkpoints in {out}. Put `out` on a disk that all of them share."
            )
        config = world.gather(config)[0]  # a default that rests on a measurement must not differ between ranks
        engine = build_engine(config, world, checkpoint)
        _announce(plan, engine, start)
        peak = None if device.is_gpu and device.name not in GPUS else device.tflops * 1e12 * world.size
        yield Run(config, world, shards, engine, start, peak, Records(config, start.step) if world.is_main else None)


def local_setting(world: World, vocab_size: int, data_tokens: int | None) -> Setting:
    can_compile = missing_compiler(world.device) is None
    return Setting(describe_device(world.device), world.size, vocab_size, data_tokens, can_compile)


def _plan(config: RunConfig, shards: ShardSet, world: World) -> Plan:
    setting = local_setting(world, shards.tokenizer.vocab_size, shards.train.num_tokens)
    plan, device = Plan(resolve(config, setting), setting), setting.device
    if plan.config.train.compile and not setting.can_compile:
        raise UserError(f"train.compile=true needs {missing_compiler(world.device)}. Install it, or set it to false.")
    if device.is_gpu and config.data.mask_documents:  # flex attention, which always compiles
        if not setting.can_compile:
            raise UserError(f"data.mask_documents on a GPU needs {missing_compiler(world.device)}. Install it.")
        if plan.config.model.head_dim < 16:
            raise UserError("data.mask_documents on a GPU needs a model.head_dim of at least 16.")
    if not supports(world.device, precision := plan.config.train.precision):
        raise UserError(f"train.precision={precision} is not supported by {device.name}. Set it to bf16 or fp16.")
    if (needed := plan.memory.state + plan.memory.working) > device.memory_gib:
        raise UserError(
            f"The model's weights, gradients and optimizer state take {needed:,.0f} GiB on each of "
            f"{world.size} rank(s), and this {device.name} has {device.memory_gib:,.0f} GiB. "
            "Use more ranks or a smaller model; `llm plan` sizes one."
        )
    return plan


def _announce(plan: Plan, engine: Engine, start: Position) -> None:
    model, train, setting = plan.config.model, plan.config.train, plan.setting
    log.info(
        f"{total_params(model):,} parameters ({active_params(model):,} active) on {setting.num_ranks} x "
        f"{engine.layout.device}: {train.precision}, {plan.config.optim.name}, {engine.layout.kernels['attention']} "
        f"attention, recompute {train.recompute}, {'compiled' if train.compile else 'not compiled'}"
    )
    log.info(
        f"{f'{train.minutes:g} minutes: about ' if train.minutes else ''}{plan.tokens:,} tokens in steps of "
        f"{plan.config.tokens_per_step:,}, which is {plan.tokens / (setting.data_tokens or 1):.3g} passes over the data"
    )
    if start.step:
        log.info(f"Resuming after step {start.step:,}")
