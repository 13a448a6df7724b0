"""The notes at the top of a recipe: its idea and source, and the lines that the tool obeys."""

import ast
import re
import textwrap

from variants.merge import Change, changes_of

DIRECTIVE = re.compile(r"(Includes|Includes if it fits|Leaves out|Needs|Not with|Told): ")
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


def prose_of(diff: str) -> list[str]:
    """The title, the idea and the source, without commands and directives."""
    paragraphs = re.split(r"\n\s*\n", notes_of(diff).strip("\n"))
    kept = [x for x in paragraphs if not x.startswith("    ") and not DIRECTIVE.match(x)]
    return [" ".join(paragraph.split()) for paragraph in kept] or [""]


def wrapped(text: str, first: str, others: str) -> list[str]:
    options = {"initial_indent": first, "subsequent_indent": others}
    return textwrap.wrap(text, 100, break_on_hyphens=False, **options)  # type: ignore[arg-type]


def explained(diff: str) -> list[Change]:
    """Its changes, with its prose as a comment above the first class or function that it adds."""
    changes = changes_of(diff)
    comment = [line for text in prose_of(diff) for line in wrapped(text, "# ", "# ")]
    for i, change in enumerate(changes):
        for j, line in enumerate(change.new):
            if line.startswith(("class ", "def ", "@")):
                changes[i] = change._replace(new=(*change.new[:j], *comment, *change.new[j:]))
                return changes
    return changes


def entry_of(name: str, diff: str) -> str:
    """What a docstring says of a recipe: its idea, and what it is told about the tasks."""
    lines = wrapped(f"{name}: {prose_of(diff)[0].split(': ', 1)[-1]}", "- ", "  ")
    lines += [f"  Told: {words}" for words in directives(diff, "Told")]
    return "\n".join([*lines, ""]).replace("\\", "\\\\").replace('"""', '\\"\\"\\"')


def header_of(source: str) -> str:
    """All of a script up to the quotes that close its docstring, or nothing if it has none."""
    module = ast.parse(source)
    if ast.get_docstring(module) is None:
        return ""
    text = "\n".join(source.split("\n")[: module.body[0].end_lineno])
    return text.removesuffix('"""') if text.endswith('"""') else ""


def recipes_in(source: str) -> list[str]:
    return re.findall(r"(?m)^- (\w+): ", header_of(source).partition(HEADING)[2])


def with_entries(source: str, added: dict[str, str], removed: dict[str, str]) -> str:
    """The script, whose docstring lists its recipes."""
    header = old = header_of(source)
    if not header:
        header = '"""A variant.'
        source = f'"""\n{source}'
    if HEADING not in header:
        header = header.rstrip("\n") + HEADING
    for name, diff in removed.items():
        header = header.replace(entry_of(name, diff), "")
    header += "".join(entry_of(name, diff) for name, diff in added.items())
    return header + source.removeprefix(old)
