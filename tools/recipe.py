"""Turn a training script into a variant with the diffs in recipes/.

python tools/recipe.py make replay ppo_gnn_task.py       writes ppo_gnn_task_replay.py
python tools/recipe.py make replay+ewc ppo_gnn_task.py   writes ppo_gnn_task_replay_ewc.py
python tools/recipe.py refresh                           rewrites the diffs after a script changed
python tools/recipe.py refresh replay --variant X.py     rewrites one diff from a variant you edited
"""

import argparse
import difflib
import re
import sys
from pathlib import Path

from variants.merge import Misfit, merged
from variants.stamp import PLAIN, release_of, stamped

TOOLS = Path(__file__).resolve().parent
ROOT = TOOLS.parent
DIFFS = [*ROOT.glob("recipes/*.diff"), *TOOLS.glob("recipes/*.diff")]  # in a checkout, or installed
RECIPES = {path.stem: path for path in sorted(DIFFS)}


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        sys.exit(f"error: {path} is not UTF-8 text")


def script_path(text: str) -> Path:
    """A file of yours, or else the project's own script of that name."""
    path = Path(text).expanduser()
    is_ours = re.fullmatch(r"ppo_(cnn|gnn)_(domain|task)\.py", text)
    return ROOT / text if is_ours and not path.exists() else path


def check_names(names: list[str], source: str) -> None:
    """A recipe's notes may hold the lines `Not with: NAME, NAME. Why.` and `Needs: LINE`."""
    for name in names:
        if name not in RECIPES or names.count(name) > 1:
            sys.exit(f"error: {name!r} is repeated, or is none of {', '.join(RECIPES)}")
        notes = read(RECIPES[name]).partition("\n--- ")[0]
        for others, reason in re.findall(r"(?m)^Not with: (.*?)\. (.*)", notes):
            if clashes := set(others.split(", ")) & set(names):
                sys.exit(f"error: {name} does not combine with {min(clashes)}. {reason}")
        for line in re.findall(r"(?m)^Needs: (.*)", notes):
            if line not in source:
                sys.exit(f"error: {name} does not fit: it needs a script with {line}")


def apply(recipes: str, script: Path) -> str:
    """The variant that NAME or NAME+NAME makes. That of a released script counts as released."""
    source = read(script)
    names = sorted(recipes.split("+"))
    check_names(names, source)
    try:
        variant = merged(source, {name: read(RECIPES[name]) for name in names})
    except Misfit as error:
        sys.exit(f"error: {script}: {error}")
    return stamped(variant, "+".join(names)) if release_of(source) == PLAIN else variant


def kind_of(source: str) -> list[str]:
    """The lines that tell the four scripts apart."""
    return re.findall(r"(?m)^(?:EXPERIMENT|ENCODER) = .*", source)


def refreshed(name: str, variant: Path | None = None) -> str:
    """The recipe's notes, then its diff against today's version of the script that it names."""
    notes, _, diff = read(RECIPES[name]).partition("\n--- ")
    if not diff.strip():
        sys.exit(f"error: {RECIPES[name]} names no script in a line like `--- ppo_gnn_task.py`")

    base = ROOT / diff.split()[0]
    old = stamped(read(base))
    new = stamped(read(variant).rstrip("\n") + "\n" if variant else apply(name, base))
    if new == old or kind_of(new) != kind_of(old):
        sys.exit(f"error: {variant} must be a changed copy of {base.name}, as the {name} recipe is")

    old_lines = old.splitlines(keepends=True)
    new_lines = old_lines[:1] + new.splitlines(keepends=True)[1:]  # the stamp is no part of a diff
    lines = difflib.unified_diff(old_lines, new_lines, base.name, f"{base.stem}_{name}.py", n=2)
    return notes + "\n" + "".join(lines)


def make(recipes: str, script: Path, out: Path | None) -> None:
    text = apply(recipes, script)
    out = (out or Path(f"{script.stem}_{recipes.replace('+', '_')}.py")).expanduser()
    with open(out, "x", encoding="utf-8") as file:  # never over a variant that may have been edited
        file.write(text)
    print(f"wrote {out}")


def refresh(names: list[str], variant: Path | None) -> None:
    for name in names:
        text = refreshed(name, variant)
        RECIPES[name].write_text(text, encoding="utf-8", newline="\n")
        print(f"refreshed {name}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("make", help="write a variant script")
    command.add_argument("recipe", help=f"one or more, joined by +, of: {', '.join(RECIPES)}")
    command.add_argument("script", type=script_path)
    command.add_argument("--out", type=Path, help="default: SCRIPT_RECIPE.py in the current folder")

    command = commands.add_parser("refresh", help="rewrite the diffs")
    command.add_argument("recipe", nargs="?", choices=RECIPES, help="default: all")
    command.add_argument("--variant", type=Path, help="take the recipe's changes from this file")

    args = parser.parse_args()
    if args.command == "refresh" and args.variant and not args.recipe:
        parser.error("--variant needs the recipe's name")
    return args


def main() -> None:
    args = parse_args()
    try:
        if args.command == "make":
            make(args.recipe, args.script, args.out)
        else:
            refresh([args.recipe] if args.recipe else list(RECIPES), args.variant)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
