"""Apply several unified diffs to one text. Each is placed in the unchanged text, then all merge."""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

Lines = tuple[str, ...]
# The lines above and below a change that must match, from the surest guess to the last.
CONTEXTS = [(2, 2), (1, 1), (2, 0), (1, 0), (0, 2), (0, 1), (0, 0)]


class Misfit(ValueError):
    """A diff has no place in the text, or two rewrite the same lines."""


class Change(NamedTuple):
    old: Lines
    new: Lines
    above: Lines
    below: Lines


class Edit(NamedTuple):
    start: int  # lines[start:end] are replaced
    end: int
    lines: Lines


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


def landmarks(lines: Collection[str]) -> list[str]:
    """A definition is known by its name, whatever has become of its arguments."""
    return [x.partition("(")[0] if x.startswith(("def ", "class ")) else x for x in lines]


def placed(change: Change, lines: list[str]) -> Edit | None:
    """An insertion needs only the line above it, such as an EDIT mark, or else the one below."""
    marks = landmarks(lines)
    for above, below in CONTEXTS:
        head = change.above[-above:] if above else ()
        wanted = landmarks([*head, *change.old, *change.below[:below]])
        starts = [i + len(head) for i in range(len(marks)) if marks[i : i + len(wanted)] == wanted]
        if len(starts) == 1:
            edit = Edit(starts[0], starts[0] + len(change.old), change.new)
            return edit if tuple(lines[edit.start : edit.end]) == change.old else None
    return None


def owners_of(lines: list[str], recipes: dict[str, list[Change]]) -> dict[Edit, str]:
    """Each edit, with the name of its recipe. An edit that two recipes share is made once."""
    owners = {}
    for name, changes in recipes.items():
        for change in changes:
            if not (edit := placed(change, lines)):
                line = next(filter(None, [*change.old, *change.above[-1:], *change.below])).strip()
                problem = f"{name} does not fit: it needs the lines at `{line}` as they were"
                raise Misfit(f"{problem}. Put them back, or make the change by hand")
            owners[edit] = name
    return owners


def order(edit: Edit) -> tuple[int, int, int]:
    """Of two insertions at one place the deeper comes first, since it continues the block above."""
    first = next((line for line in edit.lines if line), "")
    return edit.start, edit.end, len(first.lstrip()) - len(first)


def edited(lines: list[str], owners: dict[Edit, str]) -> str:
    result: list[str] = []
    position = 0
    previous = ""
    for edit in sorted(owners, key=order):
        if edit.start < position:
            raise clash(previous, owners[edit], lines[edit.start])
        result += [*lines[position : edit.start], *edit.lines]
        position = edit.end
        previous = owners[edit]
    return "\n".join(result + lines[position:])


def clash(first: str, second: str, line: str) -> Misfit:
    problem = f"{first} and {second} both rewrite the lines at `{line.strip()}`"
    return Misfit(f"{problem}. Take one of them, and give --without for one that is included")


def merged(source: str, recipes: dict[str, list[Change]], outranks: Collection[Lines] = ()) -> str:
    """Where (a, b) is in `outranks`, a's rewrite of a line takes the place of b's."""
    lines = source.split("\n")
    owners = owners_of(lines, recipes)
    for first, second in itertools.permutations(list(owners.items()), 2):
        is_same_line = first[0].start == second[0].start < first[0].end == second[0].end
        if is_same_line and (first[1], second[1]) in outranks:
            owners.pop(second[0], None)
    return edited(lines, owners)
