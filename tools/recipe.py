"""Turn a training script into a variant with one of the diffs in recipes/. Needs `patch`.

python tools/recipe.py make replay ppo_gnn_task.py    writes ppo_gnn_task_replay.py
python tools/recipe.py refresh                        rewrites the diffs after the scripts changed
python tools/recipe.py refresh replay --variant X.py  rewrites one diff from a variant you edited
"""

import argparse
import difflib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RECIPES = {path.stem: path for path in sorted(ROOT.glob("recipes/*.diff"))}


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        sys.exit(f"error: {path} is not UTF-8 text")


def apply(name: str, script: Path) -> str:
    """The variant's text."""
    if not shutil.which("patch"):
        sys.exit("error: recipes need the `patch` command, which is not installed")

    with tempfile.TemporaryDirectory() as folder:
        variant = Path(folder, "variant.py")
        variant.write_bytes(read(script).encode())  # with the line ends that a diff has

        # Of a hunk's two lines of context, the outer may differ. With more fuzz it fits anywhere.
        command = ["patch", "--force", "--fuzz=1", "-i", str(RECIPES[name]), variant.name]
        result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        if result.returncode:
            failures = [line for line in result.stdout.splitlines() if "FAILED at" in line]
            cause = " ".join(failures) or result.stderr.strip()
            sys.exit(f"error: the {name} recipe does not fit {script}: {cause}")
        return read(variant)


def kind_of(source: str) -> list[str]:
    """The lines that tell the four scripts apart."""
    return re.findall(r"(?m)^(?:EXPERIMENT|ENCODER) = .*", source)


def refreshed(name: str, variant: Path | None = None) -> str:
    """The recipe's notes, then its diff against today's version of the script that it names."""
    notes, _, diff = read(RECIPES[name]).partition("\n--- ")
    if not diff.strip():
        sys.exit(f"error: {RECIPES[name]} names no script in a line like `--- ppo_gnn_task.py`")

    base = ROOT / diff.split()[0]
    old = read(base)
    new = read(variant).rstrip("\n") + "\n" if variant else apply(name, base)
    if new == old or kind_of(new) != kind_of(old):
        sys.exit(f"error: {variant} must be a changed copy of {base.name}, as the {name} recipe is")

    lines = difflib.unified_diff(
        old.splitlines(keepends=True),
        new.splitlines(keepends=True),
        fromfile=base.name,
        tofile=f"{base.stem}_{name}.py",
        n=2,
    )
    return notes + "\n" + "".join(lines)


def make(name: str, script: Path, out: Path | None) -> None:
    text = apply(name, script)
    out = out or Path(f"{script.stem}_{name}.py")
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
    command.add_argument("recipe", choices=RECIPES)
    command.add_argument("script", type=Path)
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
