"""Errors that reach the user as one message, with no traceback."""


class Failure(Exception):
    """The work was attempted and did not succeed."""

    exit_status = 1


class BadInput(Failure):
    """The request cannot be served as given. The message names the cause and the fix."""

    exit_status = 2
