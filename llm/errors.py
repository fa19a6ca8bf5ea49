"""The exceptions that end a command with a message, and without a traceback."""


class UserError(ValueError):
    """A mistake that the user can fix. The message gives the cause and the fix, and is shown without a traceback."""


class Damaged(UserError):
    """A stored file is not as it was written."""


class Interrupted(Exception):
    """A signal has ended a run in good order."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
