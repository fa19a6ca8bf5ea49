from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llm.cli.common import Json, Overrides, number, show, size
from llm.errors import UserError

if TYPE_CHECKING:
    from llm.config.schema import RunConfig
    from llm.plan.forecast import Plan
    from llm.plan.recipe import Setting


def command(
    config: Annotated[str | None, typer.Argument(help="A model to cost, or settings without a size to keep.")] = None,
    overrides: Overrides = None,
    gpu: Annotated[str | None, typer.Option(help="Such as h100, a YAML file, or `local` to measure here.")] = None,
    gpus: Annotated[int | None, typer.Option(parser=size, metavar="N", help="How many; 1 unless given.")] = None,
    hours: Annotated[float | None, number("A budget of wall time. For a given model: find the GPUs.")] = None,
    dollars: Annotated[float | None, number("A budget of money.")] = None,
    flops: Annotated[float | None, number("A budget of training FLOPs.")] = None,
    params: Annotated[float | None, number("Cost a dense model of this size, instead of a budget.")] = None,
    tokens: Annotated[float | None, number("Cost a run on so many tokens, instead of a budget.")] = None,
    inference_tokens: Annotated[
        float | None, number("Tokens that the model will serve, which favour a small one.")
    ] = None,
    price: Annotated[float | None, number("Dollars for one GPU for one hour.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="Your shards: they set the vocabulary and limit the tokens.")
    ] = None,
    dense: Annotated[bool, typer.Option("--dense", help="Never choose a mixture of experts.")] = False,
    law: Annotated[Path | None, typer.Option(help="A law from `llm fit`, instead of Chinchilla's.")] = None,
    write: Annotated[Path | None, typer.Option(help="Write the config to this new file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the iso-FLOP curve into this new PNG, SVG or PDF.")] = None,
    as_json: Json = False,
) -> None:
    """Size a model to a budget, or cost a model."""
    from llm.cli.target import find_device, planned_setting
    from llm.config.load import ANY_SIZE, DATA_KEYS, build_config, has_size, load_settings
    from llm.config.schema import AUTO
    from llm.plan.cost import config_for, cost_model
    from llm.plan.law_file import read_law
    from llm.plan.size import FOLLOW_THE_SIZE, Budget, rank_plans
    from llm.train.init_from import build_run

    overrides = [*(overrides or []), *([f"data.path={data}"] if data else [])]
    if config and "=" in config and not Path(config).exists():
        overrides, config = [config, *overrides], None
    defaults = {"out": f"runs/{write.stem if write else 'planned'}", "data.path": "shards"}
    base = load_settings(config, overrides, defaults)
    sized = has_size(base)
    is_model = bool(sized or params or tokens)
    if sum(map(bool, (sized, params or tokens, hours and not is_model, dollars, flops))) != 1:
        raise UserError("Give exactly one of --hours, --dollars, --flops, a sized CONFIG, and --params or --tokens.")
    if not sized:
        base = {key: value for key, value in base.items() if value != AUTO}
        if taken := [key for key in FOLLOW_THE_SIZE if base.get(key)]:
            raise UserError(f"The planner chooses {taken[0]} along with the size. Remove it.")
    if gpu is None and (hours or dollars):
        raise UserError("A budget of time or money needs --gpu, such as --gpu h100 or --gpu local.")
    if is_model and hours and gpus is not None:
        raise UserError("For a given model, give --gpus to learn the time, or --hours to learn the GPUs.")
    if dense and (sized or base.get("model.num_experts")):
        raise UserError("--dense is for a budget. For a CONFIG, add model.num_experts=0.")
    if is_model and inference_tokens:
        raise UserError("--inference-tokens is for a budget, from which the size is chosen.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {plot} must end in .png, .svg or .pdf.")
    for path in (write, plot):
        if path and path.exists():
            raise UserError(f"{path} already exists. Choose another name, or remove it.")
    device = find_device(gpu or "h100")
    device = replace(device, dollars_per_hour=price or device.dollars_per_hour)
    given = build_run(base) if sized else build_config(base | ANY_SIZE)
    names_data = config or any(text.startswith(DATA_KEYS) for text in overrides)
    setting = planned_setting(given if names_data else None, data, device, 1 if gpus is None else gpus)
    setting = replace(setting, law=read_law(law)) if law else setting
    if dense and setting.law.num_experts:
        raise UserError(f"{law} was fitted to runs with experts, so it cannot size a --dense model.")
    if dollars:
        if device.dollars_per_hour is None:
            raise UserError(f"No price is known for {device.name}. Give one with --price.")
        hours = dollars / device.dollars_per_hour / setting.num_ranks

    def plans_for(setting: Setting) -> list[Plan]:
        if is_model:
            return cost_model(given if sized else config_for(base, setting, params, tokens), setting, hours)
        return rank_plans(base, Budget(setting, hours, flops, inference_tokens or 0), dense)

    plans = _measured(plans_for, setting) if gpu == "local" else plans_for(setting)
    launch = _launch(plans[0], write)
    _report(plans, not is_model, launch, as_json)
    if write:
        _write(plans[0], write, given, has_law=law is not None)
    if plot:
        from llm.report.isoflop import plot_isoflop

        plot_isoflop(plans[0], plot)


def _measured(plans_for: Callable[[Setting], list[Plan]], setting: Setting) -> list[Plan]:
    """If the measured speed leads to another width, that is measured too."""
    from llm.train.measure import measured_device

    plans = plans_for(setting)
    widths: set[int] = set()
    while len(widths) < 2 and plans[0].config.model.dim not in widths:
        widths.add(plans[0].config.model.dim)
        plans = plans_for(replace(setting, device=measured_device(plans[0])))
    return plans


def _report(plans: list[Plan], sized: bool, launch: str | None, as_json: bool) -> None:
    from llm.plan import explain
    from llm.plan.cost import what_would_fit

    plan, notes = plans[0], explain.cautions(plans[0])
    if plan.config.init_from:
        notes.insert(0, "The loss is that of a run from random weights. It does not count what init_from has learnt.")
    if not plan.fits:
        notes.insert(
            0, f"This does not fit {plan.setting.num_ranks} x {plan.setting.device.name}. {what_would_fit(plan)}"
        )
    if as_json:
        others = [other.summary() for other in plans[1:]]
        more = {"hours_range": explain.hours_range(plan), "runners_up": others, "notes": notes, "launch": launch}
        show(plan.summary() | more, as_json)
        return
    _table(explain.choices(plan, sized, len(plans) > 1))
    if plans[1:]:
        print("\nRunners-up")
        _table(explain.alternatives(plans[1:]))
    print("", *notes, f"Train it with: {launch}" if launch else "Add --write FILE to get the config.", sep="\n")


def _table(rows: list[tuple[str, str, str]]) -> None:
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    for what, value, why in rows:
        print(f"{what:{first}}  {value:{second}}  {why}".rstrip())


def _launch(plan: Plan, path: Path | None) -> str | None:
    if path is None:
        return None
    num_ranks = plan.setting.num_ranks
    each = max(size for size in range(1, plan.setting.device.per_node + 1) if num_ranks % size == 0)
    nodes = f"--nnodes {num_ranks // each} --rdzv-backend c10d --rdzv-endpoint HOST " * (each < num_ranks)
    launcher = "llm" if num_ranks == 1 else f"torchrun {nodes}--nproc-per-node {each} -m llm"
    return f"{launcher} train {shlex.quote(str(path))}"


def _write(plan: Plan, path: Path, given: RunConfig, has_law: bool) -> None:
    from llm.config.load import build_config, flatten, to_yaml

    settings = flatten(plan.config.to_dict())
    # What depends on the machine, or on shards that we have not seen, is left to the trainer.
    settings["train.compile"] = given.train.compile
    if plan.setting.data_tokens is None:
        settings["model.vocab_size"] = given.model.vocab_size
    expected = {"tokens_per_s": plan.tokens_per_s, "memory_gib": plan.memory.total, "loss": has_law and plan.loss}
    settings |= {f"plan.{key}": float(f"{value:.4g}") if value else None for key, value in expected.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(to_yaml(build_config(settings)))
