"""Errors that reach the user as a message, without a traceback."""


class LaunchError(Exception):
    """The message names the cause and the remedy."""

    exit_code = 1


class InputError(LaunchError):
    """A bad spec, file or command line."""

    exit_code = 2


class DiskFull(LaunchError):
    """On a node."""
