"""What dpmerge tells people when something is wrong."""

from dataclasses import dataclass


class InputError(ValueError):
    """Bad input. The message names the file, the field and the fix."""


class Refused(Exception):
    """The input is well formed, but a check said no."""


@dataclass(frozen=True)
class Notice:
    """A warning: a stable code for programs, and a sentence for people."""

    code: str
    message: str
