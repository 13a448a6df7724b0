"""Apply a unified diff to a text that may have gained lines anywhere."""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

Lines = tuple[str, ...]
# The lines above and below a change that must match, from the surest guess to the last.
CONTEXTS = [(2, 2), (1, 1), (2, 0), (1, 0), (0, 2), (0, 1), (0, 0)]


class Misfit(ValueError):
    """A recipe has no place in a script."""


class Change(NamedTuple):
    old: Lines
    new: Lines
    above: Lines
    below: Lines


def changes_of(diff: str) -> list[Change]:
    changes = []
    for text in re.split(r"(?m)^@@.*\n", diff)[1:]:
        hunk = [line or " " for line in text.removesuffix("\n").split("\n")]
        before = tuple(line[1:] for line in hunk if line[0] != "+")
        at = 0
        for is_context, run in itertools.groupby(hunk, lambda line: line[0] == " "):
            group = list(run)
            old = tuple(line[1:] for line in group if line[0] != "+")
            new = tuple(line[1:] for line in group if line[0] == "+")
            if len(old) == len(new):  # line by line, so that two diffs can share some of them
                for i, line in enumerate(new, at):
                    changes.append(Change((before[i],), (line,), before[:i], before[i + 1 :]))
            elif not is_context:
                changes.append(Change(old, new, before[:at], before[at + len(old) :]))
            at += len(old)
    return changes


def landmarks(lines: Collection[str]) -> str:
    """The lines as one text. A definition is known by its name, whatever its arguments are now."""
    return re.sub(r"(?m)^((def|class) \w+)\(.*", r"\1", "\n".join(["", *lines, ""]))


def place_of(change: Change, text: str) -> int | None:
    """An insertion needs only the line above it, such as an EDIT mark, or else the one below."""
    for above, below in CONTEXTS:
        head = change.above[-above:] if above else ()
        wanted = landmarks([*head, *change.old, *change.below[:below]])
        if 0 <= text.find(wanted) == text.rfind(wanted):
            return text.count("\n", 0, text.find(wanted)) + len(head)
    return None


def applied(name: str, changes: list[Change], source: str) -> str:
    lines = source.split("\n")
    text = landmarks(lines)
    placed = []
    for change in changes:
        start = place_of(change, text)
        if start is None or tuple(lines[start : start + len(change.old)]) != change.old:
            line = next(filter(None, [*change.old, *change.above[-1:], *change.below])).strip()
            problem = f"{name} does not fit: it needs the lines at `{line}` as they were"
            raise Misfit(f"{problem}. Put them back, or make the change by hand")
        placed.append((start, change))

    for start, change in sorted(placed, reverse=True):
        lines[start : start + len(change.old)] = change.new
    return "\n".join(lines)
