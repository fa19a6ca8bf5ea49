"""A job that runs on every rank beside training.

Collectives from two threads could be ordered differently on different ranks, and then hang. So the job only asks for
them, and the train loop makes them between steps, once all ranks have asked.
"""

import time
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple, TypeVar

from llm.parallel.world import World

T = TypeVar("T")


class _End(NamedTuple):
    error: BaseException | None


class _Cancelled(Exception):
    """The job has failed on another rank."""


class Background:
    def __init__(self, world: World, clean_up: Callable[[], None] = lambda: None) -> None:
        """Rank 0 cleans up after a job that failed, once it has stopped on all ranks."""
        self._world, self._clean_up = world, clean_up
        self._thread: Thread | None = None
        self._asked: SimpleQueue[Any] = SimpleQueue()
        self._answers: SimpleQueue[list[Any] | None] = SimpleQueue()

    @property
    def running(self) -> bool:
        """The same on all ranks."""
        return self._thread is not None

    @property
    def waiting(self) -> bool:
        """When this holds on all ranks, call `serve`."""
        return not self._asked.empty()

    def start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
                self._asked.put(_End(None))
            except _Cancelled:
                pass
            except BaseException as error:
                self._asked.put(_End(error))

        assert self._thread is None
        self._thread = Thread(target=run, name="checkpoint", daemon=True)
        self._thread.start()

    def gather(self, value: T) -> list[T]:
        """For the job: `World.gather`."""
        if self._world.size == 1:
            return [value]
        self._asked.put(value)
        if (values := self._answers.get()) is None:
            raise _Cancelled
        return values

    def serve(self) -> None:
        """Make the job's next collective. If it has failed on any rank, its error is raised on all."""
        own = self._asked.get()
        values = self._world.gather(own)
        if not (ends := [value for value in values if isinstance(value, _End)]):
            return self._answers.put(values)
        if not isinstance(own, _End):
            self._answers.put(None)
        self._thread = None
        if errors := [end.error for end in ends if end.error]:
            self._world.on_main(self._clean_up)
            raise errors[0]

    def finish(self) -> None:
        # By polling, because a rank that waited inside a collective for a slow disk would time out.
        while self.running:
            if self._world.count(self.waiting) == self._world.size:
                self.serve()
            else:
                time.sleep(0.002)
