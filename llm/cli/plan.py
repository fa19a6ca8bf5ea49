from __future__ import annotations

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm.cli.common import Json, Overrides, positive, show, size
from llm.errors import UserError

if TYPE_CHECKING:
    from llm.plan.size import Plan

log = logging.getLogger(__name__)

GPUS_PER_NODE = 8


def _number(help_text: str) -> Any:
    return typer.Option(parser=positive, metavar="X", help=help_text)


def command(
    config: Annotated[str | None, typer.Argument(help="A config or preset to cost, instead of a budget.")] = None,
    overrides: Overrides = None,
    gpu: Annotated[str | None, typer.Option(help="Such as h100 or a100; `local` measures this computer.")] = None,
    gpus: Annotated[int, typer.Option(parser=size, metavar="N", help="How many.")] = 1,
    hours: Annotated[float | None, _number("A budget of wall time.")] = None,
    dollars: Annotated[float | None, _number("A budget of money.")] = None,
    flops: Annotated[float | None, _number("A budget of training FLOPs.")] = None,
    price: Annotated[float | None, _number("Dollars for one GPU for one hour.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="Your shards: they set the vocabulary and limit the tokens.")
    ] = None,
    dense: Annotated[bool, typer.Option("--dense", help="Never choose a mixture of experts.")] = False,
    write: Annotated[Path | None, typer.Option(help="Write the config to this new file.")] = None,
    as_json: Json = False,
) -> None:
    """Size a model to a budget, or cost a config."""
    from llm.cli.target import find_device, note_assumptions, planned_setting
    from llm.config.load import load_config
    from llm.config.schema import AUTO
    from llm.plan.recipe import MAX_PASSES, resolve
    from llm.plan.size import Plan, plan_budget

    if sum(budget is not None for budget in (config, hours, dollars, flops)) != 1:
        raise UserError("Give exactly one of --hours, --dollars, --flops and a CONFIG.")
    if gpu is None and (hours or dollars):
        raise UserError("A budget of time or money needs --gpu, such as --gpu h100 or --gpu local.")
    if config and dense:
        raise UserError("--dense is for a budget. For a CONFIG, add model.num_experts=0.")
    if write and write.exists():
        raise UserError(f"{write} already exists. Choose another --write, or remove it.")
    device = find_device(gpu or "h100")
    device = replace(device, dollars_per_hour=price or device.dollars_per_hour)
    base = {"out": f"runs/{write.stem if write else 'planned'}", "data.path": str(data or "shards")}
    given = (
        load_config(config, [*(overrides or []), *([f"data.path={data}"] if data else [])], base) if config else None
    )
    setting = planned_setting(given, data, device, gpus)
    if given:
        plan = Plan(resolve(given, setting), setting)
    else:
        if dollars:
            if device.dollars_per_hour is None:
                raise UserError(f"No price is known for {device.name}. Give one with --price.")
            hours = dollars / device.dollars_per_hour / gpus
        plan = plan_budget(base, setting, hours, flops, dense)
        if setting.data_tokens and plan.tokens > 0.9 * MAX_PASSES * setting.data_tokens:
            log.info("The plan reads the data %d times, and may leave budget unused. More text would help.", MAX_PASSES)
    note_assumptions(setting)
    _report(plan, as_json)
    if write:
        _write(
            plan, write, keep_vocab=setting.data_tokens is not None or bool(given and given.model.vocab_size != AUTO)
        )


def _report(plan: Plan, as_json: bool) -> None:
    summary, model, train = plan.summary(), plan.config.model, plan.config.train
    if not as_json:
        experts = f"{model.num_experts} experts" if model.num_experts else "dense"
        summary["config"] = (
            f"width {model.dim}, {model.num_layers} layers, {experts}; steps of {train.batch_size} x "
            f"{plan.config.data.seq_len} tokens; micro-batch {train.micro_batch_size}, recompute {train.recompute}"
        )
    show(summary, as_json)
    if not plan.fits:
        log.warning("This does not fit %d x %s. Raise --gpus.", plan.setting.num_ranks, plan.setting.device.name)


def _write(plan: Plan, path: Path, keep_vocab: bool) -> None:
    from llm.config.load import to_yaml
    from llm.config.schema import AUTO

    config, num_ranks = plan.config, plan.setting.num_ranks
    # What depends on the machine, or on shards that we have not seen, is left to the trainer.
    update = {"train": config.train.model_copy(update={"compile": AUTO})}
    model = config.model if keep_vocab else config.model.model_copy(update={"vocab_size": AUTO})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(to_yaml(config.model_copy(update={**update, "model": model})))
    launcher = "llm" if num_ranks == 1 else f"torchrun --nproc-per-node {num_ranks} -m llm"
    if num_ranks > GPUS_PER_NODE:
        launcher = (
            f"torchrun --nnodes N --nproc-per-node {GPUS_PER_NODE} --rdzv-backend c10d --rdzv-endpoint HOST -m llm"
        )
    log.info("Train it with: %s train %s", launcher, shlex.quote(str(path)))
