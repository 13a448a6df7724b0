"""Apply several unified diffs to one text. Each is placed in the unchanged text, then all merge."""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple


class Misfit(ValueError):
    """A diff has no place in the text, or two rewrite the same lines."""


class Edit(NamedTuple):
    start: int  # lines[start:end] are replaced
    end: int
    lines: tuple[str, ...]


def place_of(hunk: list[str], lines: list[str]) -> int:
    """Where the hunk starts. Its outermost lines of context may differ, if it then fits once."""
    old = [line[1:] for line in hunk if line[0] != "+"]
    for fuzz in (0, 1):
        first = fuzz if hunk[0][0] == " " else 0
        last = len(old) - fuzz if hunk[-1][0] == " " else len(old)
        wanted = old[first:last]
        places = [i for i in range(len(lines)) if lines[i : i + len(wanted)] == wanted]
        if len(places) == 1:
            return places[0] - first
    landmark = next(line.strip() for line in old if line.strip())
    raise Misfit(f"the lines around `{landmark}` are missing, changed or repeated")


def edits_of(diff: str, lines: list[str]) -> list[Edit]:
    edits = []
    for text in re.split(r"(?m)^@@.*\n", diff)[1:]:
        hunk = [line or " " for line in text.removesuffix("\n").split("\n")]
        position = place_of(hunk, lines)
        for is_context, run in itertools.groupby(hunk, lambda line: line[0] == " "):
            group = list(run)
            old = [line for line in group if line[0] != "+"]
            new = tuple(line[1:] for line in group if line[0] == "+")
            if len(old) == len(new):  # line by line, so that two diffs can share some of them
                edits += [Edit(i, i + 1, (line,)) for i, line in enumerate(new, position)]
            elif not is_context:
                edits.append(Edit(position, position + len(old), new))
            position += len(old)
    return edits


def order(edit: Edit) -> tuple[int, int, int]:
    """Of two insertions at one place the deeper comes first, since it continues the block above."""
    first = next((line for line in edit.lines if line), "")
    return edit.start, edit.end, len(first.lstrip()) - len(first)


def owners_of(lines: list[str], diffs: dict[str, str]) -> dict[Edit, str]:
    """Each edit, with the name of its diff. An edit that two diffs share is made once."""
    owners: dict[Edit, str] = {}
    for name, diff in diffs.items():
        try:
            owners |= dict.fromkeys(edits_of(diff, lines), name)
        except Misfit as error:
            raise Misfit(f"{name} does not fit: {error}") from error
    return owners


def edited(lines: list[str], owners: dict[Edit, str]) -> str:
    result: list[str] = []
    position = 0
    previous = ""
    for edit in sorted(owners, key=order):
        if edit.start < position:
            place = lines[edit.start].strip()
            raise Misfit(f"{previous} and {owners[edit]} both rewrite the lines at `{place}`")
        result += [*lines[position : edit.start], *edit.lines]
        position = edit.end
        previous = owners[edit]
    return "\n".join(result + lines[position:])


def merged(source: str, diffs: dict[str, str], outranks: Collection[tuple[str, str]] = ()) -> str:
    """Where (a, b) is in `outranks`, a's rewrite of a line takes the place of b's."""
    lines = source.split("\n")
    owners = owners_of(lines, diffs)
    for first, second in itertools.permutations(list(owners.items()), 2):
        is_same_line = first[0].start == second[0].start < first[0].end == second[0].end
        if is_same_line and (first[1], second[1]) in outranks:
            owners.pop(second[0], None)
    return edited(lines, owners)
