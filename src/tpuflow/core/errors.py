"""Errors whose message is all that a user needs to see."""

import difflib
from collections.abc import Iterable, Iterator


class TpuflowError(Exception):
    """A failure with a known cause, shown without a traceback."""

    exit_status = 1
    may_pass = False  # whether the same run again may succeed, with nothing changed


class InputError(TpuflowError):
    """Bad settings or data. Trying again unchanged cannot help."""

    exit_status = 2


class GaveUp(TpuflowError):
    """The chips could not be had or kept. The same run goes on once they can."""

    may_pass = True


class Interrupted(TpuflowError):
    """A worker was told to leave. The same job again goes on from where it was."""

    exit_status = 42
    may_pass = True


class Stopped(Interrupted):
    """The workers left because they were asked to, and not because one was lost."""


class StartAgain(Interrupted):
    """A worker has put something right that its peers can only learn of by starting again."""

    exit_status = 43


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those behind it, down to the first."""
    while error:
        yield error
        reason = getattr(error, "reason", None)  # where urllib3 keeps it
        error = reason if isinstance(reason, Exception) else error.__cause__ or error.__context__


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence with the nearest spelling of `word`, or else with the choices."""
    spellings = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), spellings, n=1):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    return f"Choose from: {', '.join(spellings.values()) or '(none)'}."
