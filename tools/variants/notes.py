"""The notes at the top of a recipe: its idea, and the lines that the tool obeys."""

import re
import textwrap

HEADING = "\n\nIt has these recipes:\n"


def notes_of(diff: str) -> str:
    return diff.partition("\n--- ")[0]


def directives(diff: str, word: str) -> list[str]:
    """What follows `WORD: ` in the notes."""
    return re.findall(rf"(?m)^{word}: (.*)", notes_of(diff))


def listed(diff: str, word: str) -> dict[str, str]:
    """The recipes in lines like `WORD: NAME, NAME. Why.`, each with the reason."""
    lines = [line.partition(". ") for line in directives(diff, word)]
    return {name.strip(): reason for names, _, reason in lines for name in names.split(",")}


def entry_of(name: str, diff: str) -> str:
    """What a docstring says of a recipe: its idea, and what it is told about the tasks."""
    idea = diff.partition("\n")[0].split(": ", 1)[-1]
    lines = textwrap.wrap(f"- {name}: {idea}", 100, subsequent_indent="  ", break_on_hyphens=False)
    lines += [f"  Told: {words}" for words in directives(diff, "Told")]
    return "\n".join([*lines, ""]).replace("\\", "\\\\").replace('"""', '\\"\\"\\"')


def header_of(source: str) -> str:
    """All of a script up to the quotes that close its docstring, or nothing if it has none."""
    found = re.match(r'(?s)(\s*#[^\n]*\n)*\s*r?"""(\\.|[^\\])*?(?=""")', source)
    return found[0] if found else ""


def recipes_in(source: str) -> list[str]:
    return re.findall(r"(?m)^- (\w+): ", header_of(source).partition(HEADING)[2])


def with_entries(source: str, added: list[str], removed: list[str]) -> str:
    """The script, whose docstring lists its recipes."""
    if not header_of(source):
        source = f'"""A variant."""\n{source}'
    header = old = header_of(source)
    if HEADING not in header:
        header = header.rstrip("\n") + HEADING
    for entry in removed:
        header = header.replace(entry, "")
    return header + "".join(added) + source.removeprefix(old)
