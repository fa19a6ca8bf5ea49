import logging
from functools import partial
from typing import Annotated, Any

import typer

from llm.cli.common import Json, Model, one_process, show, size
from llm.errors import UserError

log = logging.getLogger(__name__)

TOKENS, LONGEST = 2**17, 8192  # the defaults for a model that was not trained here


def _count(help_text: str) -> Any:
    return typer.Option(parser=size, metavar="N", help=help_text)


def command(
    model: Model,
    data: Annotated[str | None, typer.Option(metavar="DIR", help="Shards to score. [default: a run's own]")] = None,
    split: Annotated[str | None, typer.Option(metavar="val|train", help="Their part to score. [default: val]")] = None,
    tokens: Annotated[int | None, _count("The most tokens to read of them. [default: eval.tokens, or 131072]")] = None,
    tasks: Annotated[str | None, typer.Option(metavar="A,B", help="Tasks of lm-eval, or YAML files of such.")] = None,
    limit: Annotated[int | None, _count("Score only the first N items of each task.")] = None,
    shots: Annotated[int | None, _count("Examples before each item. [default: the task's own]")] = None,
    seq_len: Annotated[int | None, _count("Tokens seen at once. [default: as trained; imported, up to 8192]")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="fp32|bf16", help="[default: a run's own]")] = None,
    quantize: Annotated[str | None, typer.Option(metavar="int8|int4", help="Score the quantized model.")] = None,
    as_json: Json = False,
) -> None:
    """Measure a model's loss on shards, and its scores on tasks."""
    one_process("eval")
    names = [name.strip() for name in (tasks or "").split(",") if name.strip()]
    for flag, value, least in (
        ("tokens", tokens, 1),
        ("limit", limit, 1),
        ("shots", shots, 0),
        ("seq-len", seq_len, 2),
    ):
        if value is not None and value < least:
            raise UserError(f"--{flag} is {value}; it must be at least {least}.")
    if not names and (tasks, limit, shots) != (None, None, None):
        raise UserError("No task is named. Give --tasks, such as hellaswag,piqa; --limit and --shots are for those.")
    if split not in (None, "val", "train"):
        raise UserError(f"--split is {split}; it must be val or train.")

    import llm
    from llm.infer.evaluate import open_data, score_data
    from llm.infer.jobs import compute_here
    from llm.infer.likelihood import batch_tokens
    from llm.infer.tasks import Tasks
    from llm.interop.stored import open_model

    stored = open_model(model)
    run = stored.checkpoint.config if stored.checkpoint else None
    length = seq_len or (run.data.seq_len if run else min(stored.context_length, LONGEST))
    if length > stored.context_length:
        log.warning("--seq-len is past the model's context length of %d.", stored.context_length)
    try:
        shards = open_data(stored, data, split or "val")
    except UserError as error:
        if not names or (data, split, tokens) != (None, None, None):
            raise
        shards = None
        if run:
            log.warning("The loss is left out. %s", error)
    chosen = Tasks(names, limit, shots) if names else None

    if run and not (dtype or quantize):
        dtype = "bf16" if run.train.precision in ("bf16", "fp8") else "fp32"
    lm = llm.load(stored.name, dtype=dtype or None, quantize=quantize)
    result: dict[str, Any] = dict.fromkeys(("loss", "perplexity", "bits_per_byte"))
    if shards:
        most, masked = tokens or (run.eval.tokens if run else TOKENS), bool(run and run.data.mask_documents)
        result |= score_data(lm, shards, split or "val", length, most, masked)
    if chosen:
        from llm.infer.harness import Backend

        backend = Backend(lm.tokenizer, length, batch_tokens(lm.device), partial(compute_here, lm))
        result["tasks"] = chosen.score(backend, errors=True)
    if as_json:
        return show(result, as_json)
    parts = [result.pop(key, {}) for key in ("sources", "tasks")]
    show(result | {f"{name}:" if name in result else name: own for part in parts for name, own in part.items()}, False)
