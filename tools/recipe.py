"""Turn a training script into a variant with the diffs in recipes/.

python tools/recipe.py make replay ppo_gnn_task.py       writes ppo_gnn_task_replay.py
python tools/recipe.py make replay+ewc ppo_gnn_task.py   writes ppo_gnn_task_replay_ewc.py
python tools/recipe.py make solver ppo_gnn_task.py       a bundle: several recipes under one name
python tools/recipe.py refresh                           rewrites the diffs after a script changed
python tools/recipe.py refresh replay --variant X.py     rewrites one diff from a variant you edited
"""

import argparse
import difflib
import re
import sys
from collections.abc import Collection
from pathlib import Path

from variants.merge import Misfit, edited, merged, owners_of
from variants.notes import directives, header_of, listed, notes_of, with_notes
from variants.stamp import STAMP, is_plain, label_of, stamped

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


def included(name: str, above: tuple[str, ...] = ()) -> list[str]:
    """The recipes that `Includes: NAME, NAME` brings along, and those that they bring."""
    if name not in RECIPES or name in above:
        sys.exit(f"error: {name!r} includes itself, or is none of {', '.join(RECIPES)}")
    diff = read(RECIPES[name])
    direct = listed(diff, "Includes") + listed(diff, "Includes if it fits")
    return direct + [x for part in direct for x in included(part, (*above, name))]


def misfits(diffs: dict[str, str], source: str) -> list[str]:
    """A recipe's notes may hold the lines `Not with: NAME, NAME. Why.` and `Needs: LINE`."""
    found = []
    added = "".join(re.findall(r"(?m)^\+.*", "".join(diffs.values())))
    for name, diff in diffs.items():
        for line in directives(diff, "Not with"):
            others, _, reason = line.partition(". ")
            if clashes := set(others.split(", ")) & set(diffs):
                found.append(f"{name} does not combine with {min(clashes)}. {reason}")
        for line in directives(diff, "Needs"):
            if line not in source + added:
                found.append(f"{name} does not fit: it needs a script with {line}")
    return found


def chosen(recipes: str, without: Collection[str], source: str) -> dict[str, str]:
    """The text of each recipe that NAME+NAME stands for in this script, by name."""
    asked = recipes.split("+")
    if repeated := [name for name in asked if asked.count(name) > 1]:
        sys.exit(f"error: {repeated[0]!r} is repeated")
    names = {*asked, *(part for name in asked for part in included(name))}
    if strangers := set(without) - (names - set(asked)):
        sys.exit(f"error: --without {min(strangers)} is not among what {recipes} includes")
    diffs = {name: read(RECIPES[name]) for name in sorted(names - set(without))}

    optional = {x for name in names for x in listed(read(RECIPES[name]), "Includes if it fits")}
    unwanted = {x for diff in diffs.values() for x in listed(diff, "Leaves out")}
    for name in sorted(optional - set(asked)):
        others = {x: diff for x, diff in diffs.items() if x != name}
        if name in unwanted or misfits(diffs, source) != misfits(others, source):
            diffs = others
    if problems := misfits(diffs, source):
        sys.exit(f"error: {problems[0]}")
    return diffs


def apply(recipes: str, script: Path, without: Collection[str] = ()) -> str:
    """The variant that NAME or NAME+NAME makes. It is released if all its parts are."""
    source = read(script)
    diffs = chosen(recipes, without, source)
    outranks = {(name, part) for name in diffs for part in included(name)}
    try:
        variant = merged(source, diffs, outranks)
    except Misfit as error:
        sys.exit(f"error: {script}: {error}")

    bundles_first = sorted(diffs, key=lambda name: -len(included(name)))
    variant = with_notes(variant, [diffs[name] for name in bundles_first])
    label = label_of(diffs)
    return stamped(variant, label) if label and is_plain(source) else variant


def kind_of(source: str) -> list[str]:
    """The lines that tell the four scripts apart."""
    return re.findall(r"(?m)^(?:EXPERIMENT|ENCODER) = .*", source)


def unified(old: str, new: str, base: Path, name: str) -> str:
    sides = [text.splitlines(keepends=True) for text in (old, new)]
    names = [base.name, f"{base.stem}_{name}.py"]
    return "".join(difflib.unified_diff(sides[0], sides[1], names[0], names[1], n=2))


def own_part(name: str, base: Path, variant: Path) -> str:
    """The variant without its stamp, its docstring and what the recipe includes."""
    old = read(base)
    new = read(variant).rstrip("\n") + "\n"
    new = header_of(old) + new.removeprefix(header_of(new))
    new = STAMP.sub(lambda _: next(STAMP.finditer(old))[0], new)
    if new == old or kind_of(new) != kind_of(old):
        sys.exit(f"error: {variant} must be a changed copy of {base.name}, as the {name} recipe is")

    lines = old.split("\n")
    edits = owners_of(lines, {name: unified(old, new, base, name)})
    theirs = owners_of(lines, {part: read(RECIPES[part]) for part in included(name)})
    if any(edit.start == edit.end for edit in theirs):
        sys.exit(f"error: {name} is a bundle: edit {RECIPES[name]}, or one of its recipes")
    return edited(lines, {edit: name for edit in edits if edit not in theirs})


def refreshed(name: str, variant: Path | None = None) -> str:
    """The recipe's notes, then its diff against today's version of the script that it names."""
    text = read(RECIPES[name])
    diff = text.partition("\n--- ")[2]
    if not diff.strip() and included(name) and not variant:
        return text
    if not diff.strip():
        sys.exit(f"error: {RECIPES[name]} names no script in a line like `--- ppo_gnn_task.py`")

    base = ROOT / diff.split()[0]
    try:
        new = own_part(name, base, variant) if variant else merged(read(base), {name: text})
    except Misfit as error:
        sys.exit(f"error: {base}: {error}")
    fresh = notes_of(text) + "\n" + unified(read(base), new, base, name)
    has_only_moved = re.sub(r"(?m)^@@.*", "", fresh) == re.sub(r"(?m)^@@.*", "", text)
    return text if has_only_moved else fresh


def make(recipes: str, script: Path, out: Path | None, without: list[str]) -> None:
    text = apply(recipes, script, without)
    out = (out or Path(f"{variant_stem(script.stem, recipes, without)}.py")).expanduser()
    with open(out, "x", encoding="utf-8") as file:  # never over a variant that may have been edited
        file.write(text)
    print(f"wrote {out}, with {', '.join(chosen(recipes, without, read(script)))}")


def variant_stem(stem: str, recipes: str, without: Collection[str]) -> str:
    return "_".join([stem, *filter(None, recipes.split("+")), *(f"no_{x}" for x in without)])


def refresh(names: list[str], variant: Path | None) -> None:
    for name in names:
        text = refreshed(name, variant)
        if text != read(RECIPES[name]):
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
    command.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out a recipe that another includes; repeatable",
    )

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
            make(args.recipe, args.script, args.out, args.without)
        else:
            refresh([args.recipe] if args.recipe else list(RECIPES), args.variant)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
