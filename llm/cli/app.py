"""The `llm` program: its verbs, its log, and how it ends on a mistake."""

import atexit
import gc
import logging
import os
import sys
import time
from typing import NoReturn

import typer

from llm.cli import (
    check,
    eval,
    export,
    fit,
    generate,
    inspect,
    plan,
    quickstart,
    report,
    shard,
    sweep,
    tokenizer,
    train,
)
from llm.errors import Interrupted, UserError

GRACE_SECONDS = 10

app = typer.Typer(
    help="Pretrain a Llama 4 decoder: text and a budget in, a model out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for verb in (quickstart, tokenizer, shard, inspect, plan, sweep, fit, check, train, report, eval, generate, export):
    app.command(verb.__name__.rpartition(".")[2])(verb.command)


class _Stderr(logging.Handler):
    """Looks up the stream for each line, because the live display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def main() -> None:
    # Full collections while importing and leaving take a third of a short command. Young cycles go as soon as ever.
    gc.set_threshold(700, 10, 100)
    atexit.register(gc.freeze)
    log = logging.getLogger("llm")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        app(prog_name="llm")
    except Interrupted as interrupted:
        log.info("%s", interrupted)
        _exit(128 + interrupted.signal)
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))


def _fail(message: str) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # A mistake usually strikes every rank. The first reports it, and the launcher then ends the others.
        time.sleep(GRACE_SECONDS)
    print(f"error: {message}", file=sys.stderr, flush=True)
    _exit(2)


def _exit(status: int) -> NoReturn:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        os._exit(status)  # other ranks may be inside a collective, which an orderly exit would wait for
    sys.exit(status)
