"""Defines the exception for errors that the user can correct."""


class UserError(Exception):
    """Invalid input or settings. The command line prints the message without a traceback."""
