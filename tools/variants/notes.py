"""The notes at the top of a recipe: its idea and source, and the lines that the tool obeys."""

import ast
import re
import textwrap

DIRECTIVE = re.compile(r"(Includes|Includes if it fits|Leaves out|Needs|Not with|Released): ")
HEADING = "\n\nThis variant has these recipes.\n\n"


def notes_of(diff: str) -> str:
    return diff.partition("\n--- ")[0]


def directives(diff: str, word: str) -> list[str]:
    """What follows `WORD: ` in the notes."""
    return re.findall(rf"(?m)^{word}: (.*)", notes_of(diff))


def listed(diff: str, word: str) -> list[str]:
    """The recipes in lines like `WORD: NAME, NAME. Why.`"""
    lines = [line.partition(". ")[0] for line in directives(diff, word)]
    return [name.strip() for line in lines for name in line.split(",")]


def wrapped(text: str, indent: str) -> str:
    lines = textwrap.wrap(" ".join(text.split()), 100 - len(indent), break_on_hyphens=False)
    return "\n".join(indent + line for line in lines)


def prose_of(diff: str) -> str:
    """The idea and the source, without commands and directives, as text for a docstring."""
    paragraphs = re.split(r"\n\s*\n", notes_of(diff).strip("\n"))
    kept = [x for x in paragraphs if not x.startswith("    ") and not DIRECTIVE.match(x)]
    first, *others = kept or [""]
    filled = [wrapped(first, ""), *(wrapped(paragraph, "    ") for paragraph in others)]
    return "\n".join(filled).replace("\\", "\\\\").replace('"""', '\\"\\"\\"')


def header_of(source: str) -> str:
    """All of a script up to the quotes that close its docstring, or nothing if it has none."""
    try:
        module = ast.parse(source)
    except SyntaxError:
        return ""
    if ast.get_docstring(module) is None:
        return ""
    text = "\n".join(source.split("\n")[: module.body[0].end_lineno])
    return text.removesuffix('"""') if text.endswith('"""') else ""


def with_notes(source: str, diffs: list[str]) -> str:
    """The script, with each recipe's prose at the end of its docstring."""
    header = header_of(source)
    if not header:
        return source
    prose = "\n\n".join(map(prose_of, diffs))
    return header.rstrip("\n") + HEADING + prose + "\n" + source.removeprefix(header)
