"""A plan in words: each choice with its reason, and what the estimates cannot vouch for."""

from collections.abc import Sequence
from dataclasses import asdict

from llm.config.layout import Grid
from llm.plan.counts import active_params, total_params
from llm.plan.forecast import Plan
from llm.plan.laws import CHINCHILLA, usual_batch
from llm.plan.recipe import MAX_PASSES
from llm.plan.speed import step_time

Row = tuple[str, str, str]  # what, the value, and why
# How far off the speed may be. The first covers most of the published runs, and the others are our guesses.
SPEED_ERROR = {"dense": 0.25, "moe": 0.4, "measured": 0.1}
SWEPT_WIDTH, SWEPT_STEPS = 512, 1500


def short(number: float) -> str:
    scale, suffix = next(
        (pair for pair in zip((1e12, 1e9, 1e6, 1e3), "TBMK", strict=True) if number >= pair[0]), (1, "")
    )
    return f"{number / scale:.3g}{suffix}" if number < 999.5 * scale else f"{number / scale:,.0f}{suffix}"


def duration(hours: float) -> str:
    value, unit = (hours / 24, "days") if hours > 96 else (hours, "hours") if hours >= 1 else (hours * 60, "minutes")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def hours_range(plan: Plan) -> tuple[float, float]:
    kind = "measured" if plan.setting.device.speed_factor != 1 else "moe" if plan.config.model.num_experts else "dense"
    error = 0 if plan.config.train.minutes else SPEED_ERROR[kind]
    return plan.hours / (1 + error), plan.hours * (1 + error)


def layout_text(plan: Plan) -> str:
    axes = [f"{axis} {size}" for axis, size in asdict(Grid.of(plan.config, plan.setting.num_ranks)).items() if size > 1]
    engine = [plan.config.parallel.engine] * (plan.config.parallel.engine != "fsdp")
    return ", ".join(engine + axes) or "one device"


def choices(plan: Plan, sized: bool, compared: bool) -> list[Row]:
    """`sized` says that the planner chose the model, and `compared` that it tried other numbers of experts."""
    config, setting, memory = plan.config, plan.setting, plan.memory
    model, train, device = config.model, config.train, setting.device
    active, total, time = active_params(model), total_params(model), step_time(config, device, setting.num_ranks)
    passes = f", {short(plan.tokens / setting.data_tokens)} passes over the data" if setting.data_tokens else ""
    larger = config.tokens_per_step / usual_batch(plan.tokens)
    spread = setting.law.loss_range(*plan.worth)
    price = device.dollars_per_hour and device.dollars_per_hour * setting.num_ranks
    low, high = hours_range(plan)
    rows = [
        (
            "model",
            f"width {model.dim}, {model.num_layers} layers",
            "the lowest loss in the budget" if sized else "given",
        ),
        ("experts", str(model.num_experts or "none"), "by loss at equal cost" * compared if sized else "given"),
        ("parameters", short(active), f"active, of {short(total)}" if total > active else ""),
        ("tokens", short(plan.tokens), f"{plan.tokens / active:,.0f} for each active parameter{passes}"),
        ("flops", f"{plan.flops:.3g}", ""),
        (
            "loss",
            f"{plan.loss:.3f}",
            f"{spread[0]:.3f} to {spread[1]:.3f}" if spread else "on Chinchilla's text, not yours",
        ),
        ("batch", f"{train.batch_size:,} x {config.data.seq_len:,}", f"{larger:.2g} times the usual for this length"),
        ("learning rate", f"{config.optim.lr:g}", "from the width and the steps"),
        (
            "layout",
            layout_text(plan),
            f"a step waits {time.traffic / time.total:.0%} for messages" * bool(time.traffic),
        ),
        ("micro-batch", f"{train.micro_batch_size}, recompute {train.recompute}", "the fastest that fits" * plan.fits),
        (
            "memory",
            f"{short(memory.total)} of {device.memory_gib:,.0f} GiB",
            "state {}, working copies {}, activations {}".format(*map(short, memory)),
        ),
        ("speed", f"{short(plan.tokens_per_s)} tokens/s", f"on {setting.num_ranks:,} x {device.name}"),
        ("time", duration(plan.hours), f"{duration(low)} to {duration(high)}" * (low < high)),
    ]
    if price:
        expected, least, most = (f"${price * h:,.{2 * (price * low < 100)}f}" for h in (plan.hours, low, high))
        rows.append(("cost", expected, f"{least} to {most}" * (low < high)))
    return rows


def alternatives(plans: Sequence[Plan]) -> list[Row]:
    rows = []
    for plan in plans:
        model = plan.config.model
        kind = f"{model.num_experts} experts" if model.num_experts else "dense"
        what = f"{short(active_params(model))} {kind}, {short(plan.tokens)} tokens"
        how = f"{layout_text(plan)}; batch {plan.config.train.batch_size:,}, recompute {plan.config.train.recompute}"
        rows.append((what, f"loss {plan.loss:.3f} in {duration(plan.hours)}", how))
    return rows


def cautions(plan: Plan) -> list[str]:
    config, setting, notes = plan.config, plan.setting, []
    low, high = setting.law.flops_range
    if (times := max(plan.flops / high, low / plan.flops)) > 1.5:
        whose = "Chinchilla's" if setting.law is CHINCHILLA else "your"
        beyond = "more compute than the largest" if plan.flops > high else "less compute than the smallest"
        notes.append(f"The loss and the size are extrapolated: {times:,.0f} times {beyond} of {whose} runs.")
    if config.model.num_experts != setting.law.num_experts:
        notes.append(
            "What experts gain comes from another law, for other models."
            if config.model.num_experts
            else "The law is for MoE runs."
        )
    if config.model.dim > SWEPT_WIDTH or plan.tokens > SWEPT_STEPS * config.tokens_per_step:
        notes.append("The learning rate is extrapolated from small runs. `llm check` tests it.")
    if setting.device.is_gpu and setting.device.speed_factor == 1:
        notes.append("The speed rests on other stacks' published runs. `--gpu local` measures ours.")
    if setting.num_ranks > 1 and setting.device.speed_factor != 1:
        notes.append("One rank was timed. What several lose to each other is an estimate.")
    if setting.data_tokens is None:
        notes.append(f"No shards were read, so this assumes {setting.vocab_size} ids and unlimited text.")
    elif plan.tokens > 0.9 * MAX_PASSES * setting.data_tokens:
        notes.append(f"It reads the data {plan.tokens / setting.data_tokens:.0f} times. More text would help.")
    return notes
