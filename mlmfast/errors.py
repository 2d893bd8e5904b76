"""The error for a user's mistake in a file or an option."""


class UsageError(ValueError):
    """On the command line it gets one line and no traceback."""


class NotFinite(UsageError):
    """A model gave NaN or an infinity."""


class TooLong(UsageError):
    """A text is past the limit, and may not be cut."""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
