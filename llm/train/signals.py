"""Turning the signals that ask a job to end into a note, which the train loop reads between steps."""

import os
import signal
import threading
import time
from contextlib import ExitStack
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
PARENT = os.getppid()  # taken early, because a launcher can be killed during a long start-up


class Signals(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._number, self._when, self._listening = 0, 0.0, False
        self._launcher = PARENT if "TORCHELASTIC_RUN_ID" in os.environ else None

    def listen(self) -> None:
        """Until this is called there is nothing to save, and a signal ends the process at once."""
        if not self._listening and threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                self.callback(signal.signal, number, signal.signal(number, self._note))
        self._listening = True

    @property
    def number(self) -> int:
        """Of the first signal, or 0. Workers whose launcher was killed would hold the run folder for ever."""
        if not self._number and self._launcher not in (None, os.getppid()):
            self._note(signal.SIGTERM, None)
        return self._number

    def older_than(self, seconds: float) -> bool:
        return bool(self.number) and time.monotonic() - self._when > seconds

    def _note(self, number: int, frame: Any) -> None:
        if not self._number:
            self._number, self._when = number, time.monotonic()
        if number == signal.SIGINT and self._launcher is None:  # a second Ctrl-C does not wait
            signal.signal(number, signal.SIG_DFL)
