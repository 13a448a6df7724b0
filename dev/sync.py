"""Keep the four training scripts in step.

    python dev/sync.py ppo_gnn_task.py    carry its code over to the siblings that share it
    python dev/sync.py --check            print any drift, and fail if there is some

Below its docstring a script is shared code, cut by blocks that run from `# >>> encoder` to
`# <<< encoder`, or the same with `experiment`. Shared code goes to all three siblings, and a block
to the one with the same encoder or experiment. The docstring is each script's own, and so is the
checksum, which is renewed.

examples/ppo_hierarchical.py gets the same support, with the quicker view of the recipe fast_walls.
"""

import argparse
import ast
import difflib
import itertools
import re
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tools"))
import recipe  # noqa: E402
from variants.stamp import stamped  # noqa: E402

SCRIPTS = {
    f"ppo_{encoder}_{experiment}.py": {
        "encoder": encoder,
        "experiment": experiment,
        "shared": "all",
    }
    for encoder in ("cnn", "gnn")
    for experiment in ("domain", "task")
}
HIERARCHICAL = Path("examples", "ppo_hierarchical.py")
SUPPORT = "# The algorithm ends here"
BLOCK = re.compile(r"^ *# >>> (encoder|experiment)\n.*?^ *# <<< \1\n", re.MULTILINE | re.DOTALL)
MARKER = re.compile(r"^ *# (>>>|<<<) ", re.MULTILINE)


class Piece(NamedTuple):
    kind: str  # own, shared, encoder or experiment
    text: str


Pieces = list[Piece]


def split(path: Path) -> Pieces:
    text = path.read_text(encoding="utf-8")
    module = ast.parse(text, path.name)
    if ast.get_docstring(module) is None:
        sys.exit(f"error: {path.name} has no docstring")

    header = text.splitlines(keepends=True)[: module.body[0].end_lineno]
    position = len("".join(header))
    pieces = [Piece("own", text[:position])]
    blocks = list(BLOCK.finditer(text, position))
    if len(MARKER.findall(text)) != 2 * len(blocks):
        sys.exit(f"error: {path.name} has a block marker that is unpaired or nested")

    for block in blocks:
        pieces.append(Piece("shared", text[position : block.start()]))
        pieces.append(Piece(block[1], block[0]))
        position = block.end()
    pieces.append(Piece("shared", text[position:]))
    return pieces


def carried_over(source: Path, target: Path) -> str:
    """The text of `target` once it has all that it shares with `source`."""
    theirs = split(source)
    ours = split(target)
    if [piece.kind for piece in theirs] != [piece.kind for piece in ours]:
        sys.exit(
            f"error: {source.name} and {target.name} have different blocks; "
            "put a new block's markers in all four"
        )

    in_common = SCRIPTS[source.name].items() & SCRIPTS[target.name].items()
    shared = {kind for kind, _ in in_common}
    text = ""
    for new, old in zip(theirs, ours, strict=True):
        text += new.text if new.kind in shared else old.text
    return stamped(text)


def with_support(root: Path) -> str:
    """The hierarchical agent's own algorithm, and then the scripts' support."""
    own = (root / HIERARCHICAL).read_text(encoding="utf-8").partition(SUPPORT)[0]
    support = recipe.apply("fast_walls", root / "ppo_gnn_task.py").partition(SUPPORT)[2]
    return stamped(own + SUPPORT + support)


def drift(root: Path) -> str:
    lines: list[str] = []
    for source, target in itertools.combinations_with_replacement(SCRIPTS, 2):
        now = (root / target).read_text(encoding="utf-8")
        wanted = carried_over(root / source, root / target)
        lines += difflib.unified_diff(
            now.splitlines(keepends=True),
            wanted.splitlines(keepends=True),
            fromfile=target,
            tofile=f"as in {source}",
            n=1,
        )
    if not lines and with_support(root) != (root / HIERARCHICAL).read_text(encoding="utf-8"):
        lines.append(f"{HIERARCHICAL} has other support, or a checksum that does not fit.\n")
    return "".join(lines)


def sync(source: Path) -> None:
    targets = [source.with_name(name) for name in SCRIPTS]
    texts = [carried_over(source, target) for target in targets]  # any error precedes all writes
    for target, text in zip(targets, texts, strict=True):
        if text != target.read_text(encoding="utf-8"):
            target.write_text(text, encoding="utf-8", newline="\n")
            print(f"updated {target.name}")
    text = with_support(source.parent)
    (source.parent / HIERARCHICAL).write_text(text, encoding="utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("script", nargs="?", type=Path, help="the script that you edited")
    choice.add_argument("--check", action="store_true", help="change nothing")
    args = parser.parse_args()
    try:
        if args.check:
            if found := drift(ROOT):
                advice = "Run dev/sync.py on the one that is right."
                sys.exit(f"{found}The scripts have drifted. {advice}")
            print("The four scripts are in step.")
        elif args.script.name in SCRIPTS:
            sync(args.script)
        else:
            sys.exit(f"error: {args.script} is not one of {', '.join(SCRIPTS)}")
    except (OSError, SyntaxError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
