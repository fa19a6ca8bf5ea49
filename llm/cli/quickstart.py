import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from llm.cli.common import Json, TextField, positive, show

log = logging.getLogger(__name__)

CODE_PROMPTS = ("class Reader:\n    def __init__(self,", "def parse(text):\n    if not")
PROMPT_TOKENS, SAMPLE_TOKENS = 12, 120


def command(
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="[INPUT]...", help="Your text. [default: Python's standard library]")
    ] = None,
    out: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/quickstart"),
    minutes: Annotated[float, typer.Option(parser=positive, metavar="M", help="The most time to train for.")] = 3.0,
    text_field: TextField = "text",
    as_json: Json = False,
) -> None:
    """Go from text to a trained model and its samples."""
    from llm.prep.sources import Corpus

    corpus = Corpus.find(inputs, text_field, images=False) if inputs else None
    (corpus or Corpus([])).check_options(text_field, separator=None)

    import llm
    from llm.data.shards import ShardSet
    from llm.parallel.world import World
    from llm.train.quickstart import SHARDS, quickstart, standard_library

    world = World.detect()
    result = quickstart(corpus or standard_library(), out, minutes, world)
    if world.is_main:
        model, val = llm.load(out), ShardSet(out / SHARDS).val
        opening = model.tokenizer.decode(val.tokens(0, min(PROMPT_TOKENS, val.num_tokens)).tolist())
        samples = [
            prompt + model.generate(prompt, max_tokens=SAMPLE_TOKENS, temperature=0.8, top_k=40, seed=seed)
            for seed, prompt in enumerate((opening, "") if inputs else CODE_PROMPTS)
        ]
        if as_json:
            show({"out": str(out), "samples": samples} | result, as_json)
        else:
            print(*(f"\n--- sample ---\n{sample}" for sample in samples), "", sep="\n", flush=True)
            if "val_bpb" in result:
                print(f"Validation: {result['val_bpb']:.3f} bits per byte; xz -9 needs {result['xz_bpb']:.3f}.")
        log.info('Next: llm generate %s "your prompt"', shlex.quote(str(out)))
    world.leave()
