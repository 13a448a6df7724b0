"""Turn a training script into a variant with the diffs in recipes/.

python tools/recipe.py make replay ppo_gnn_task.py       writes ppo_gnn_task_replay.py
python tools/recipe.py make replay+ewc ppo_gnn_task.py   writes ppo_gnn_task_replay_ewc.py
python tools/recipe.py make solver ppo_gnn_task.py       a bundle: several recipes under one name
python tools/recipe.py make ewc mine.py                  any copy that still has its EDIT marks
python tools/recipe.py refresh                           rewrites the diffs after a script changed
python tools/recipe.py refresh replay --variant X.py     rewrites one diff from a variant you edited
"""

import argparse
import ast
import difflib
import re
import sys
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from variants import notes
from variants.merge import Change, Misfit, applied, changes_of
from variants.notes import directives, listed
from variants.stamp import STAMP, stamped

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
    direct = [*listed(diff, "Includes"), *listed(diff, "Includes if it fits")]
    return direct + [x for part in direct for x in included(part, (*above, name))]


def misfits(diffs: dict[str, str], source: str) -> list[str]:
    """A recipe's notes may hold the lines `Not with: NAME, NAME. Why.` and `Needs: LINE`."""
    found = []
    added = "".join(re.findall(r"(?m)^\+.*", "".join(diffs.values())))
    for name, diff in diffs.items():
        for other, reason in listed(diff, "Not with").items():
            if other in diffs:
                found.append(f"{name} does not combine with {other}. {reason}")
        for line in directives(diff, "Needs"):
            if line not in source + added:
                found.append(f"{name} does not fit: it needs a script with {line}.")
    return found


def chosen(recipes: str, without: Collection[str], source: str) -> tuple[dict[str, str], list[str]]:
    """The text of each recipe that the script is to have, and why any that is included is not."""
    asked = recipes.split("+")
    if repeated := [name for name in asked if asked.count(name) > 1]:
        sys.exit(f"error: {repeated[0]!r} is repeated")
    names = {*asked, *(part for name in asked for part in included(name))}
    if strangers := set(without) - (names - set(asked)):
        sys.exit(f"error: --without {min(strangers)} is not among what {recipes} includes")
    present = RECIPES.keys() & notes.recipes_in(source)
    diffs = {name: read(RECIPES[name]) for name in sorted(names - set(without) | present)}

    left_out = []
    optional = {x for name in names for x in listed(read(RECIPES[name]), "Includes if it fits")}
    for name in sorted(optional & diffs.keys() - set(asked)):
        others = {x: diff for x, diff in diffs.items() if x != name}
        reasons = [x for x in misfits(diffs, source) if x not in misfits(others, source)]
        for other, diff in others.items():
            if name in (unwanted := listed(diff, "Leaves out")):
                reasons.append(f"{other} goes without it. {unwanted[name]}")
        if reasons:
            diffs = others
            left_out.append(f"left out {name}: {reasons[0]}")
    if problems := misfits(diffs, source):
        sys.exit(f"error: {problems[0]} Take another script, or leave one out with --without")
    return diffs, left_out


def on_top_of(other: str, name: str, changes: list[Change]) -> list[Change]:
    """What `name` has to change where `other` has been. A bundle's change wins over its parts'."""
    done = changes_of(read(RECIPES[other]))
    rewritten = {x.old[0]: x.new[0] for x in done if len(x.old) == len(x.new) == 1}
    remaining = []
    for change in changes:
        if any((change.old, change.new) == (x.old, x.new) for x in done):
            continue
        if shared := set(filter(None, change.old)) & {line for x in done for line in x.old}:
            if name in included(other):
                continue
            if other not in included(name):
                problem = f"{name} and {other} both rewrite `{max(shared, key=len).strip()}`"
                raise Misfit(f"{problem}. Choose one, with --without if it is part of another")
        old, _, above, below = (tuple(rewritten.get(x, x) for x in lines) for lines in change)
        remaining.append(Change(old, change.new, above, below))
    return remaining


def names_in(source: str) -> Counter[str]:
    """A script's classes, functions and flags."""
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.append(node.name)
            if node.name == "Args":
                names += [ast.unparse(x.target) for x in node.body if isinstance(x, ast.AnnAssign)]
    return Counter(names)


def variant_of(source: str, diffs: dict[str, str]) -> str:
    """The script, with exactly these recipes. Their lines at a mark are in the order of `diffs`."""
    present = [name for name in notes.recipes_in(source) if name in RECIPES]
    added = [name for name in diffs if name not in present]
    removed = [name for name in present if name not in diffs]
    if not added:
        raise Misfit("it has those recipes already")

    variant = source
    for name in removed:
        undone = [x._replace(old=x.new, new=x.old) for x in changes_of(read(RECIPES[name]))]
        variant = applied(name, undone, variant)
    for name in reversed(added):
        changes = changes_of(diffs[name])
        for other in present:
            changes = on_top_of(other, name, changes)
        variant = applied(name, changes, variant)
        present.append(name)

    for name, count in names_in(variant).items():
        if count > 1 and count > names_in(source)[name]:
            raise Misfit(f"it has `{name}`, and so has {'+'.join(added)}. Rename yours")
    entries = {name: notes.entry_of(name, read(RECIPES[name])) for name in present}
    return notes.with_entries(variant, [entries[x] for x in added], [entries[x] for x in removed])


def apply(recipes: str, script: Path, without: Collection[str] = ()) -> str:
    """The variant that NAME or NAME+NAME makes. It counts as unedited if the script does."""
    source = read(script)
    try:
        variant = variant_of(source, chosen(recipes, without, source)[0])
    except (Misfit, SyntaxError) as error:
        sys.exit(f"error: {script}: {error}")
    return stamped(variant) if source == stamped(source) else variant


def unified(old: str, new: str, base: Path, name: str) -> str:
    """Only lines of one definition can match, so a new one stands whole before the next."""
    sides: list[list[str]] = [[], []]
    for text, lines in zip((old, new), sides, strict=True):
        for block in re.split(r"(?<=\n\n\n)", text):
            owner = re.findall(r"(?m)^(?:def|class|# ====) (\w+)", block)[-1:]
            lines += [f"\0{owner}\0{line}" for line in block.splitlines(keepends=True)]
    diff = difflib.unified_diff(sides[0], sides[1], base.name, f"{base.stem}_{name}.py", n=2)
    return re.sub("\0.*?\0", "", "".join(diff))


def own_part(name: str, base: Path, variant: Path) -> str:
    """The variant, with the docstring and the checksum of the script that it was made from."""
    old = read(base)
    new = read(variant).rstrip("\n") + "\n"
    if others := set(notes.recipes_in(new)) - {name}:
        raise Misfit(f"make it with --without {min(others)}, or that would become part of {name}")
    new = notes.header_of(old) + new.removeprefix(notes.header_of(new))
    new = STAMP.sub(STAMP.findall(old)[0], new)
    kinds = re.findall(r"(?m)^(?:EXPERIMENT|ENCODER) = .*", old)
    if new == old or any(line not in new + read(RECIPES[name]) for line in kinds):
        raise Misfit(f"it must be a changed copy of {base.name}, as the {name} recipe is")
    return new


def refreshed(name: str, variant: Path | None = None) -> str:
    """The recipe's notes, then its diff against today's version of the script that it names."""
    text = read(RECIPES[name])
    diff = text.partition("\n--- ")[2]
    if not diff.strip() and included(name) and not variant:
        return text
    if not diff.strip():
        sys.exit(f"error: {RECIPES[name]} names no script in a line like `--- ppo_gnn_task.py`")

    base = ROOT / diff.split()[0]
    old = read(base)
    try:
        new = own_part(name, base, variant) if variant else applied(name, changes_of(text), old)
    except Misfit as error:
        sys.exit(f"error: {variant or base}: {error}")
    fresh = notes.notes_of(text) + "\n" + unified(old, new, base, name)
    has_only_moved = re.sub(r"(?m)^@@.*", "", fresh) == re.sub(r"(?m)^@@.*", "", text)
    return text if has_only_moved else fresh


def make(recipes: str, script: Path, out: Path | None, without: list[str]) -> None:
    text = apply(recipes, script, without)
    out = (out or Path(f"{variant_stem(script.stem, recipes, without)}.py")).expanduser()
    with open(out, "x", encoding="utf-8") as file:  # never over a variant that may have been edited
        file.write(text)
    diffs, left_out = chosen(recipes, without, read(script))
    print(f"wrote {out}, with {', '.join(diffs)}", *left_out, sep="\n")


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
