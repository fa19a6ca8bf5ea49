from __future__ import annotations

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm.cli.common import Json, Overrides, one_process, show, size
from llm.errors import UserError

if TYPE_CHECKING:
    from llm.config.schema import RunConfig

log = logging.getLogger(__name__)

LIBRARIES = ("llm-pretrain", "torch", "triton", "deepspeed", "accelerate", "transformers", "tokenizers")


def command(
    config: Annotated[str | None, typer.Argument(help="A YAML file or a preset to check.")] = None,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(parser=size, metavar="N", help="Dry run: trace a step for this many GPUs.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="Their kind; h100 unless given.")] = None,
    as_json: Json = False,
) -> None:
    """Check the installation, or try out a config."""
    from llm.train.init_from import load_run

    if config is None:
        if gpus is not None or gpu:
            raise UserError("A dry run needs a CONFIG, such as `llm check llama4-scout --gpus 512`.")
        _check_installation(as_json)
    elif gpus is None and gpu is None:
        _preflight(load_run(config, overrides or []), as_json)
    else:
        one_process("check --gpus")
        settings = load_run(config, overrides or [], {"out": "runs/checked", "data.path": "shards"})
        _dry_run(settings, gpu or "h100", 1 if gpus is None else gpus, as_json)


def _check_installation(as_json: bool) -> None:
    """Under a launcher, it also shows that all ranks reach each other."""
    from importlib.metadata import distributions

    import torch

    from llm.parallel.device import describe_device, missing_compiler
    from llm.parallel.world import World

    world = World.detect()
    device, missing = describe_device(world.device), missing_compiler(world.device)
    versions = {package.name.replace("_", "-"): package.version for package in distributions()}
    with world.explaining_losses():
        world.connect()
        num_ranks = int(world.sum(torch.ones((), device=world.device)))
    result = {
        "versions": {name: versions.get(name, "missing") for name in LIBRARIES},
        "device": device.name,
        "gpus": torch.cuda.device_count(),
        "ranks": num_ranks,
        "memory_gib": device.memory_gib,
        "tflops": device.tflops,
        "bf16": device.has_bf16,
        "compiler": f"needs {missing}" if missing else "ready",
    }
    if world.is_main:
        show(result, as_json)
    world.leave()


def _preflight(config: RunConfig, as_json: bool) -> None:
    from llm.data.mixture import Mixture

    Mixture(config.data)  # a wrong path need not wait for torch to load
    if Path(config.out).is_file():
        raise UserError(f"out={config.out} is a file. Give a folder.")

    from llm.files import first_free
    from llm.parallel.world import World
    from llm.train.preflight import preflight

    plot = first_free(lambda number: Path(config.out, f"lr-range-{number}.png" if number > 1 else "lr-range.png"))
    world, findings = World.detect(), []
    with world.explaining_losses():
        for finding in preflight(config, world, plot):
            findings.append(finding)
            if world.is_main and not as_json:
                verdict = "ok" if finding.passed else "FAILED"
                print(f"{verdict:6}  {finding.name.replace('_', ' '):12}  {finding.text}", flush=True)
    failed = [finding.name.replace("_", " ") for finding in findings if not finding.passed]
    if world.is_main and as_json:
        checks = {finding.name: {"passed": finding.passed, "text": finding.text} for finding in findings}
        show({"passed": not failed, "checks": checks, "plot": str(plot)}, as_json)
    if failed:
        raise UserError(f"The config failed these checks: {', '.join(failed)}.")
    world.leave()


def _dry_run(given: RunConfig, gpu: str, num_ranks: int, as_json: bool) -> None:
    from llm.cli.target import find_device, planned_setting
    from llm.config.layout import Grid
    from llm.plan.recipe import resolve

    device = find_device(gpu)
    setting = planned_setting(given, None, device, num_ranks)
    config = resolve(given, setting)
    if setting.data_tokens is None:
        log.info("No shards were read, so this assumes %d ids.", setting.vocab_size)

    from llm.train.dry_run import dry_run

    log.info("Tracing one step")
    ranks = list(dry_run(config, device, num_ranks))
    peak = max(rank.peak for rank in ranks)
    result: dict[str, Any] = {
        "gpu": device.name,
        "gpus": num_ranks,
        "mesh": asdict(Grid.of(config, num_ranks)),
        **config.train.model_dump(include={"batch_size", "micro_batch_size", "recompute"}),
        "memory_gib": peak,
        "fits": peak <= device.memory_gib,
    }
    rows = [{"first": r.ranks[0], "last": r.ranks[-1], "state_gib": r.state, "memory_gib": r.peak} for r in ranks]
    table = {
        f"ranks {r.ranks[0]} to {r.ranks[-1]}": f"{r.peak:,.1f} GiB at the peak, {r.state:,.1f} of state" for r in ranks
    }
    show(result | ({"ranks": rows} if as_json else table), as_json)
    if not result["fits"]:
        raise UserError(
            f"A rank needs {peak:,.0f} GiB, and one {device.name} has {device.memory_gib:,.0f}. "
            "Use more GPUs, another layout, or a smaller micro-batch."
        )
