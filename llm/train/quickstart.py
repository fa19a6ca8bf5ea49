"""Every stage in one go: tokenizer, shards, plan, training. Run again, it continues where it stopped."""

import hashlib
import json
import logging
import lzma
import sysconfig
from pathlib import Path
from typing import Any

from llm.config.load import build_config, load_config
from llm.config.schema import DataConfig, RunConfig
from llm.data import tokenizer as tokenizer_files
from llm.data.mixture import Mixture
from llm.data.shards import ShardSet
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import MANIFEST, new_folder, replace_text
from llm.parallel.device import describe_device
from llm.parallel.world import World
from llm.plan.recipe import MAX_PASSES
from llm.plan.size import plan_budget
from llm.prep.bpe import sample, train_bpe
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus, FileSource
from llm.train.loop import train
from llm.train.records import CONFIG, check_run_folder, is_run_folder
from llm.train.setup import local_setting

log = logging.getLogger(__name__)

REQUEST = "quickstart.json"
SHARDS = "shards"
VAL_FRACTION = 0.02
TOKENIZER_BYTES = 20_000_000
XZ_TOKENS = 1 << 20
# Not the library's own code: installed packages, tests (some broken on purpose) and generated tables.
NOT_SOURCE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def standard_library() -> Corpus:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in root.iterdir() if path.name not in NOT_SOURCE]
    files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top]) if file.suffix == ".py"]
    # _sysconfigdata describes the machine that built this Python.
    files = [file for file in files if not file.name.startswith("_sysconfigdata")]
    return Corpus.find(sorted(file for file in files if NOT_SOURCE.isdisjoint(file.relative_to(root).parts)))


def quickstart(corpus: Corpus, out: Path, minutes: float, world: World) -> dict[str, Any]:
    if world.is_main:
        _claim(out, corpus, minutes)
        _prepare(corpus, out, flops=describe_device(world.device).tflops * 1e12 * world.size * 60 * minutes)
    world.connect()
    resuming = world.gather(is_run_folder(out))[0]
    shards = ShardSet(out / SHARDS)
    if resuming:
        config = load_config(str(out / CONFIG), [f"out={out}", f"data.path={shards.folder}"])
    else:
        config = _plan(shards, out, minutes, world)
    return train(config, world) | {"xz_bpb": xz_bits_per_byte(shards)}


def xz_bits_per_byte(shards: ShardSet) -> float:
    """What `xz -9` makes of the validation text: a yardstick that everyone knows."""
    text = shards.tokenizer.decode(shards.val.tokens(0, min(shards.val.num_tokens, XZ_TOKENS)).tolist()).encode()
    return 8 * len(lzma.compress(text, preset=9)) / len(text)


def _claim(out: Path, corpus: Corpus, minutes: float) -> None:
    """Record the request, so that another one is never answered with this one's work."""
    files = [source for source in corpus.sources if isinstance(source, FileSource)]
    listing = [(source.file.identity, source.size, source.file.stamp) for source in files]
    others = [repr(source) for source in corpus.sources if not isinstance(source, FileSource)]
    identity = [listing, files[0].options.text_field if files else "", *others]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    request = json.dumps({"input": digest, "minutes": minutes})
    if (out / REQUEST).is_file() and any((out / tokenizer_files.FOLDER).glob("*.json")):
        if (out / REQUEST).read_text("utf-8") != request:
            raise UserError(f"{out} holds a quickstart with other input or other --minutes. Choose another --out.")
        return
    check_run_folder(out, resuming=False)
    for name in (CONFIG, tokenizer_files.FOLDER, SHARDS):
        if (out / name).exists():
            raise UserError(f"{out / name} already exists. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    replace_text(out / REQUEST, request)


def _prepare(corpus: Corpus, out: Path, flops: float) -> None:
    folder = out / tokenizer_files.FOLDER
    if not (folder / tokenizer_files.MODEL_FILE).exists():
        size = corpus.size
        vocab_size = _vocab_size(flops, size)
        log.info(f"Training a tokenizer of {vocab_size:,} ids on {len(corpus.sources):,} file(s), {size / 1e6:,.1f} MB")
        tokenizer = train_bpe(sample(corpus, TOKENIZER_BYTES), vocab_size)
        with new_folder(folder, last=tokenizer_files.MODEL_FILE) as staging:
            tokenizer.save(staging)
    if not (out / SHARDS / MANIFEST).exists():
        shards = write_shards(corpus, Tokenizer.load(folder), out / SHARDS, VAL_FRACTION)
        log.info(f"Wrote {shards.train.num_tokens:,} training and {shards.val.num_tokens:,} validation tokens")


def _vocab_size(flops: float, corpus_bytes: int) -> int:
    """A small model, or a small corpus, would spend too much on a large embedding."""
    if flops > 1e17 and corpus_bytes > 1e9:
        return 32768
    return 8192 if flops > 2e15 and corpus_bytes > 3e7 else 2048


def _plan(shards: ShardSet, out: Path, minutes: float, world: World) -> RunConfig:
    """The planner chooses the shape. The run then goes by the clock, so a wrong guess at its speed costs no time."""
    base = {"out": str(out), "data.path": str(shards.folder)}
    setting = local_setting(world, Mixture(DataConfig(path=str(shards.folder))))
    model = plan_budget(base, setting, hours=minutes / 60).config.model
    shape = {f"model.{key}": getattr(model, key) for key in ("dim", "num_layers", "num_experts")}
    return build_config(base | shape | {"train.minutes": minutes, "train.max_passes": MAX_PASSES})
