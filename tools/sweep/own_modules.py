"""Find the user's modules that a script needs, by reading the code and running none of it."""

import ast
import re
from functools import cache
from pathlib import Path

# Gymnasium imports the module before the colon, in an id and in an entry point.
PREFIXED = re.compile(r"(\w+(?:\.\w+)*):\S+")


def prefixes(texts: list[str]) -> list[str]:
    return [match[1] for text in texts if (match := PREFIXED.fullmatch(text))]


@cache
def imported_names(source: bytes, file: Path) -> list[str]:
    """Dotted names that may be modules. `file` is relative to the script's folder."""
    names = []
    for node in ast.walk(ast.parse(source, str(file))):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                package = file.parts[: -node.level]  # empty unless the import is relative
                base = [*package, node.module] if node.module else package
                names += [".".join([*base, alias.name]) for alias in node.names]
            case ast.Call(args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    names.append(name)
            case ast.Constant(value=str(text)):
                names += prefixes([text])
    return names


def files_of(name: str) -> list[Path]:
    """The files that importing `name` would run, if they exist: a.b runs a's, then b's."""
    files = []
    path = Path()
    for part in name.split("."):
        if not re.fullmatch(r"\w+", part):
            break
        path /= part
        files += [path.with_suffix(".py"), path / "__init__.py"]
    return files


def own_modules(script: Path, source: bytes, flags: list[str]) -> dict[str, bytes]:
    """The files beside `script` that it or its flags import, directly or not, by relative path."""
    folder = script.resolve().parent  # where Python looks, also if the script is a link
    values = [flag.rpartition("=")[2] for flag in flags]
    waiting = imported_names(source, Path(script.name)) + prefixes(values)

    found = {script.name: source}
    while waiting:
        for file in files_of(waiting.pop()):
            key = file.as_posix()
            if key not in found and (folder / file).is_file():
                found[key] = (folder / file).read_bytes()
                waiting += imported_names(found[key], file)

    del found[script.name]
    return dict(sorted(found.items()))
