"""The one exception that users are meant to see."""


class UserError(ValueError):
    """A mistake that the user can fix. The message gives the cause and the fix, and is shown without a traceback."""
