"""The ways in which work ends early."""

from typing import Literal

Stop = Literal["budget", "time-limit", "interruption"]


class UsageError(ValueError):
    """Bad input, found before any prompt is sent. The message names the cause and the remedy."""


class Halt(Exception):
    """The run cannot go on. What it has gathered is still judged, and is never clean."""

    def __init__(self, cause: str, next_step: str, stopped_by: Stop | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.next_step = next_step
        self.stopped_by = stopped_by


class Withheld(Halt):
    """A request is not sent, since its like has shut other tenants out. Other steps can go on."""
