"""Sharing chores among worker processes, and among any other jobs that run the same command on the same folder.

Whoever does a chore holds a lock on one byte of a shared file. The lock dies with its process, so nobody needs to know
how many others there are, and the chores of a dead one fall to the rest.
"""

import errno
import fcntl
import hashlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from llm.errors import UserError

THREAD_VARIABLES = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")
START = "fork" if sys.platform == "linux" else "spawn"  # a fork need not import or load the tokenizer again

_workshop: Any = None  # of a worker process


class Chore(NamedTuple):
    """A call of one of the workshop's methods, which must do nothing if its work is done."""

    name: str
    method: str
    args: tuple[Any, ...] = ()


class Team(ExitStack):
    def __init__(self, workshop: Any, claims: Path, processes: int, threads: int) -> None:
        """Each process gets a copy of `workshop`. With one process, it is this one."""
        super().__init__()
        self._workshop, self._claims, self._processes = workshop, claims, processes
        self._pool: ProcessPoolExecutor | None = None
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
        if processes > 1:
            self._pool = ProcessPoolExecutor(processes, multiprocessing.get_context(START), _start, (workshop,))
            self.callback(self._pool.shutdown, cancel_futures=True)

    def do(self, chores: list[Chore], on_done: Callable[[Chore], None] = lambda chore: None) -> None:
        """Returns when all are done, by anyone."""
        for waiting in (False, True):
            taken = []
            for chore, done in self._attempts(chores, waiting):
                if done:
                    on_done(chore)
                else:
                    taken.append(chore)
            chores = taken

    def _attempts(self, chores: list[Chore], waiting: bool) -> Iterator[tuple[Chore, bool]]:
        if self._pool is None or len(chores) == 1:
            yield from ((chore, _attempt(chore, self._claims, waiting, self._workshop)) for chore in chores)
            return
        running: dict[Future[bool], Chore] = {}

        def finished(futures: Iterable[Future[bool]]) -> Iterator[tuple[Chore, bool]]:
            return ((running.pop(future), future.result()) for future in list(futures))

        try:
            for chore in chores:
                running[self._pool.submit(_attempt, chore, self._claims, waiting)] = chore
                if len(running) > self._processes:
                    yield from finished(wait(running, return_when=FIRST_COMPLETED).done)
            yield from finished(running)
        except BrokenProcessPool:
            raise UserError("A worker was killed, perhaps for its memory. Run the same command to go on.") from None


def _start(workshop: Any) -> None:
    global _workshop
    _workshop = workshop
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _attempt(chore: Chore, claims: Path, waiting: bool, workshop: Any = None) -> bool:
    byte = int.from_bytes(hashlib.sha256(chore.name.encode()).digest()[:7])
    with claims.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if waiting else fcntl.LOCK_NB), 1, byte)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise UserError(
                f"{claims} cannot be locked ({error.strerror}). Put --out on a disk with POSIX locks."
            ) from None
        getattr(workshop or _workshop, chore.method)(*chore.args)
    return True
