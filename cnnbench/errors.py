"""Errors that reach the user as one message, with no traceback."""


class Failure(Exception):
    """The work was attempted and did not succeed."""

    exit_status = 1


class BadInput(Failure):
    """The request cannot be served as given. The message names the cause and the fix."""

    exit_status = 2


def summary(error: Exception) -> str:
    """One line for a table. A compiler's message ends with its cause, so a long one keeps its end."""
    text = " ".join(str(error).split())[-300:].rstrip(".")
    return text if isinstance(error, Failure) else f"{type(error).__name__}: {text}"
