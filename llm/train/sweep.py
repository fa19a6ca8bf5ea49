"""Training a ladder of small models. Each is an ordinary run, so the same command continues the sweep."""

import json
import logging
from pathlib import Path
from typing import Any

from llm.config.load import build_config, flatten
from llm.config.schema import RunConfig
from llm.data.mixture import Mixture
from llm.errors import UserError
from llm.files import finished_names, folder_taken, replace_text
from llm.parallel.world import World
from llm.plan.forecast import Plan
from llm.plan.ladder import SIZED, plan_ladder
from llm.plan.recipe import resolve
from llm.train.loop import train
from llm.train.setup import local_setting

log = logging.getLogger(__name__)

LADDER = "ladder.json"
DEFAULT_SHARE = 0.1  # of the FLOPs of the config's own run
TIME_MARGIN = 0.85  # of the hours; the rest is for starting, validating and saving


def sweep(config: RunConfig, out: Path, flops: float | None, hours: float | None, world: World) -> list[Path]:
    if config.init_from:
        raise UserError("A sweep trains models of other sizes from random weights. Remove init_from.")
    data = Mixture(config.data, config.model.vision)
    if not data.has_validation:
        raise UserError(f"A sweep compares validation losses, and {data} has no validation text.")
    world = world.joined(config.parallel.timeout_minutes)
    ladder = world.on_main(lambda: _ladder(config, data, out, {"flops": flops, "hours": hours}, world))
    folders = [out / f"run-{number:02d}" for number in range(1, len(ladder["runs"]) + 1)]
    for folder, own in zip(folders, ladder["runs"], strict=True):
        sizes = ", ".join(f"{key}={round(value, 2):,}" for key, value in own.items() if value)
        log.info("Run %s of %d: %s", folder.name[-2:], len(folders), sizes)
        train(build_config(ladder["settings"] | own | {"out": str(folder)}), world)
    return folders


def _ladder(config: RunConfig, data: Mixture, out: Path, budget: dict[str, Any], world: World) -> dict[str, Any]:
    request = json.loads(json.dumps({"config": config.to_dict(), **budget}))
    if (out / LADDER).is_file():
        if (ladder := json.loads((out / LADDER).read_bytes()))["request"] != request:
            raise UserError(f"{out} holds a sweep of another config or budget. Choose another --out.")
        return ladder
    if out.is_file() or finished_names(out):
        raise folder_taken(out)
    setting = local_setting(world, data)
    whole = Plan(resolve(config, setting), setting)
    settings = {key: value for key, value in flatten(config.to_dict()).items() if not key.startswith(SIZED)}
    # Losses can be compared only at one context length, and on the same validation tokens.
    settings |= {
        "out": "-",
        "data.seq_len": whole.config.data.seq_len,
        "eval.tokens": min(whole.config.eval.tokens, 2**20),
    }
    settings |= {"eval.every": 10**9, "checkpoint.keep": 1, "log.sample_tokens": 0}

    def seconds(runs: list[dict[str, Any]]) -> list[float]:
        return [3600 * Plan(resolve(build_config(settings | own), setting), setting).hours for own in runs]

    flops = budget["flops"] or DEFAULT_SHARE * whole.flops
    if hours := budget["hours"]:
        flops = 3600 * hours * world.size * setting.device.tflops * 0.2e12
        for _ in range(2):
            flops *= TIME_MARGIN * 3600 * hours / sum(seconds(plan_ladder(settings, setting, flops)))
    runs = plan_ladder(settings, setting, flops)
    if hours:  # each run goes by the clock, so a wrong guess at the speed costs no time
        times = seconds(runs)
        minutes = [TIME_MARGIN * 60 * hours * time / sum(times) for time in times]
        runs = [own | {"train.steps": None, "train.minutes": time} for own, time in zip(runs, minutes, strict=True)]
    ladder = {"request": request, "settings": settings, "runs": runs}
    out.mkdir(parents=True, exist_ok=True)
    replace_text(out / LADDER, json.dumps(ladder, indent=1))
    return ladder
