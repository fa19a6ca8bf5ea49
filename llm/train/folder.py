"""Taking over a run folder: that all ranks share it, what the mirror knows of it, and where its records stand."""

import logging
import secrets
import shutil
import time
from pathlib import Path

from llm.checkpoint.manifest import FOLDER, Checkpoint, checkpoints_by_step
from llm.checkpoint.mirror import Mirror, MirrorError
from llm.config.schema import RunConfig
from llm.data.mixture import Mixture
from llm.errors import UserError
from llm.files import STAGING, parse_manifest, replace_text
from llm.parallel.world import World
from llm.train.records import (
    CONFIG,
    DETAILS,
    HEADER,
    HISTORY,
    METRICS,
    RECORDS,
    History,
    config_text,
    set_aside,
    wind_back,
)
from llm.train.resume import check_takeover

log = logging.getLogger(__name__)

SHARING_SECONDS = 5  # a network disk may show a new file late


def check_shared(out: Path, world: World) -> None:
    """Rank 0 leaves a file, which all must see."""
    if world.size == 1:
        return
    probe = out / f"{STAGING}-{world.gather(secrets.token_hex(8))[0]}"
    world.on_main(probe.touch)
    deadline = time.monotonic() + SHARING_SECONDS
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = world.gather(probe.exists())
    world.on_main(probe.unlink)
    if not all(seen):
        raise UserError(
            f"Rank {seen.index(False)} does not see what rank 0 writes to out={out}. Put it on a disk that all share."
        )


def agree_with_mirror(config: RunConfig, data: Mixture, mirror: Mirror | None) -> tuple[History | None, bool]:
    """The run's history, and whether the mirror can be read now. Where the mirror is ahead, its records are taken."""
    out = Path(config.out)
    ours, local = History.read(out), checkpoints_by_step(out)
    if mirror is None:
        return ours, False
    if mirror.is_folder(out):
        raise UserError(f"checkpoint.mirror={mirror.url} is the run folder itself. Give another place.")
    try:
        text, there = mirror.read(HISTORY), {step: found for step, found in mirror.readable().items() if found}
        if not (mirror.read(CONFIG) or b"").startswith(HEADER.encode()) and any(map(mirror.exists, (*RECORDS, FOLDER))):
            raise UserError(f"checkpoint.mirror={mirror.url} holds files that are not a run's. Give another place.")
    except MirrorError as error:
        if not local:  # it may hold the run, which must not start over
            raise
        log.warning("%s Resuming from the local disk.", error)
        return ours, False
    theirs = parse_manifest(text, f"{mirror.url}/{HISTORY}", History) if text else None
    if not there:
        return ours, True
    if theirs is None or (local and (ours is None or ours.id != theirs.id)):
        raise UserError(f"checkpoint.mirror={mirror.url} holds another run than out={out}. Change one of them.")
    if local and max(local) >= max(there):
        return ours, True
    if not local:
        check_takeover(config, data, there[max(there)])
    if ours and ours.id != theirs.id:
        set_aside(out)
    elif ours and len(ours.skips) > len(theirs.skips):  # the mirror's last steps have been rolled back
        return ours, True
    for name in RECORDS:
        mirror.get(name, partial := out / f"{STAGING}-{name}")
        if partial.exists():
            partial.replace(out / name)
    return theirs, True


def open_records(config: RunConfig, history: History | None, start: Checkpoint | None, branching: bool) -> History:
    out, text = Path(config.out), config_text(config)
    if (start is None or branching) and (out / CONFIG).exists() and (out / CONFIG).read_bytes() != text.encode():
        set_aside(out)
        history = None
    replace_text(out / CONFIG, text)
    for name in (METRICS, DETAILS):
        if start and branching and (inherited := start.folder.resolve().parent.parent / name).exists():
            shutil.copyfile(inherited, out / name)
    wind_back(out, start.manifest.position.step if start else 0)
    history = history or History()
    history.skips = max(history.skips, start.manifest.position.skips if start else [], key=len)
    history.write(out)
    return history
