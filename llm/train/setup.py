"""From a config to a run that is ready for its next step. Every mistake is found here, before any work."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from llm.checkpoint.manifest import Checkpoint, Position, list_checkpoints
from llm.checkpoint.mirror import Mirror
from llm.checkpoint.recover import recover, verify
from llm.config.schema import RunConfig
from llm.data.mixture import Mixture
from llm.engine import build_engine
from llm.engine.base import Engine
from llm.errors import UserError
from llm.files import exclusive
from llm.parallel.device import describe_device, missing_compiler, supports
from llm.parallel.world import World
from llm.plan.counts import active_params, total_params
from llm.plan.forecast import Plan
from llm.plan.hardware import GPUS
from llm.plan.recipe import Setting, resolve
from llm.train.folder import agree_with_mirror, check_shared, open_records
from llm.train.init_from import initial_model, pinned
from llm.train.records import Event, History, check_run_folder
from llm.train.resume import check_same_data, has_steps_left, resumed_config, resumed_position

log = logging.getLogger(__name__)

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Run:
    config: RunConfig
    world: World
    data: Mixture
    engine: Engine
    start: Position
    origin: Checkpoint | None  # what it starts from
    history: History
    mirror: Mirror | None
    peak_flops: float | None  # of all ranks together; an unknown GPU has none, and so no MFU

    @property
    def out(self) -> Path:
        return Path(self.config.out)

    def note(self, event: Event) -> None:
        self.history.events.append(event)
        self.world.on_main(lambda: self.history.write(self.out))


@contextmanager
def open_run(config: RunConfig, world: World) -> Iterator[Run]:
    out, data = Path(config.out), Mixture(config.data, config.model.vision)
    mirror = Mirror(config.checkpoint.mirror) if config.checkpoint.mirror else None
    is_new = not list_checkpoints(out)
    check_run_folder(out, resuming=not is_new)
    if is_new and not (mirror or config.cooldown_from):
        # So that a mistake leaves nothing behind, and waits for no other node.
        plan_here(pinned(config, data), data, world)
    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(exclusive(out))
        world = world.joined(config.parallel.timeout_minutes)
        check_shared(out, world)
        history, mirror_answers = world.on_main(lambda: agree_with_mirror(config, data, mirror))
        origin = recover(out, mirror if mirror_answers else None, history.skips if history else [], world)
        if branching := bool(config.cooldown_from and not origin):
            origin = verify(Checkpoint.find(Path(config.cooldown_from or "")), world)
        changes: list[str] = []
        if origin:
            holder = str(origin.folder if branching else out)
            check_same_data(data, origin.manifest, holder)
            config, changes = resumed_config(config, origin.manifest, holder, branching)
        else:
            config = pinned(config, data)
        plan = world.gather(plan_here(config, data, world))[0]  # a default may rest on a measurement
        config, device = plan.config, plan.setting.device
        start = resumed_position(config, origin, data) if origin else Position()
        engine = build_engine(config, world, origin or initial_model(config, data))
        history = world.on_main(lambda: open_records(config, history, origin, branching))
        if mirror:
            mirror.run_id = history.id
        _announce(plan, data, engine, changes)
        peak = None if device.is_gpu and device.name not in GPUS else device.tflops * 1e12 * world.size
        run = Run(config, world, data, engine, start.but(skips=history.skips), origin, history, mirror, peak)
        if config.init_from and not origin:
            log.info("Starting from the weights of %s", config.init_from)
        if origin and has_steps_left(config, start):
            text = f"Cooling down from {origin.folder}" if branching else f"Resuming after step {start.step:,}"
            log.info(text)
            run.note(Event(kind="resume", step=start.step, text=", changing ".join([text, *changes])))
        yield run


def local_setting(world: World, data: Mixture) -> Setting:
    can_compile = missing_compiler(world.device) is None
    return Setting(
        describe_device(world.device),
        world.size,
        data.vocab_size,
        data.supply,
        can_compile,
        image_share=data.image_share,
    )


def plan_here(config: RunConfig, data: Mixture, world: World) -> Plan:
    setting = local_setting(world, data)
    plan, device = Plan(resolve(config, setting), setting), setting.device
    data.check_length(plan.config.data.seq_len)
    if plan.config.train.compile and not setting.can_compile:
        raise UserError(f"train.compile=true needs {missing_compiler(world.device)}. Install it, or set it to false.")
    if device.is_gpu and config.data.mask_documents:  # flex attention, which always compiles
        if not setting.can_compile:
            raise UserError(f"data.mask_documents on a GPU needs {missing_compiler(world.device)}. Install it.")
        if plan.config.model.head_dim < 16:
            raise UserError("data.mask_documents on a GPU needs a model.head_dim of at least 16.")
    if device.is_gpu and config.parallel.offload and plan.config.train.compile and (missing := missing_compiler(HOST)):
        raise UserError(f"train.compile=true with parallel.offload needs {missing}. Install it, or set it to false.")
    if config.eval.patience and not data.has_validation:
        raise UserError(f"eval.patience needs validation text, and {data} has none.")
    if config.parallel.engine != "fsdp" and not find_spec("deepspeed"):
        raise UserError(f"parallel.engine={config.parallel.engine} needs DeepSpeed, which runs on Linux.")
    if not supports(world.device, precision := plan.config.train.precision):
        raise UserError(f"train.precision={precision} is not supported by {device.name}. Set it to bf16 or fp16.")
    if (needed := plan.memory.state + plan.memory.working) > device.memory_gib:
        raise UserError(
            f"The model's weights, gradients and optimizer state take {needed:,.0f} GiB on each of "
            f"{world.size} rank(s), and this {device.name} has {device.memory_gib:,.0f} GiB. "
            "Use more ranks or a smaller model; `llm plan` sizes one."
        )
    return plan


def _announce(plan: Plan, data: Mixture, engine: Engine, changes: list[str]) -> None:
    model, train, setting = plan.config.model, plan.config.train, plan.setting
    log.info(
        f"{total_params(model):,} parameters ({active_params(model):,} active) on {setting.num_ranks} x "
        f"{engine.layout.device}{_layout(engine)}: {train.precision}, {plan.config.optim.name}, "
        f"{engine.layout.kernels['attention']} attention, recompute {train.recompute}, "
        f"{'compiled' if train.compile else 'not compiled'}"
    )
    passes = data.passes(plan.tokens // plan.config.tokens_per_step, train.batch_size, plan.config.data.seq_len)
    over = ", ".join(f"{n:.3g} passes over {name if len(passes) > 1 else 'the data'}" for name, n in passes.items())
    timed = f"{train.minutes:.4g} minutes: about " if train.minutes else ""
    log.info(f"{timed}{plan.tokens:,} tokens in steps of {plan.config.tokens_per_step:,}, which is {over}")
    for change in changes:
        log.info("Changing %s", change)


def _layout(engine: Engine) -> str:
    axes = [f"{axis} {size}" for axis, size in engine.layout.mesh.items() if size > 1]
    return f" ({', '.join([engine.layout.engine, *axes])})" if axes or engine.layout.engine != "fsdp" else ""
