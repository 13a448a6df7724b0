"""Turn a training script into a variant with one of the diffs in recipes/. Needs the `patch` command.

python tools/recipe.py make replay ppo_gnn_task.py    writes ppo_gnn_task_replay.py
python tools/recipe.py refresh                        rewrites the diffs after the scripts have changed
python tools/recipe.py refresh replay --variant X.py  rewrites one diff from a variant that you edited
"""

import argparse
import difflib
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RECIPES = {path.stem: path for path in sorted(ROOT.glob("recipes/*.diff"))}


def apply(name: str, script: Path) -> str:
    """The variant's text. Of a hunk's two lines of context the outer may differ; with more fuzz it fits anywhere."""
    with tempfile.TemporaryDirectory() as folder:
        variant = Path(folder, "variant.py")
        command = ["patch", "--force", "--fuzz=1", "-o", variant, "-i", RECIPES[name], script.resolve()]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=folder)
        if result.returncode:
            causes = [line for line in result.stdout.splitlines() if "FAILED at" in line] or [result.stderr]
            sys.exit(f"error: the {name} recipe does not fit {script}: {' '.join(causes)}")
        return variant.read_text(encoding="utf-8")


def refreshed(name: str, variant: Path | None = None) -> str:
    """The recipe's notes, then its diff against today's version of the script that it names."""
    notes, _, diff = RECIPES[name].read_text(encoding="utf-8").partition("\n--- ")
    base = ROOT / diff.split()[0]
    old = base.read_text(encoding="utf-8")
    new = variant.read_text(encoding="utf-8") if variant else apply(name, base)
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), base.name, f"{base.stem}_{name}.py", n=2)
    return notes + "\n" + "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    make = commands.add_parser("make", help="write a variant script")
    make.add_argument("recipe", choices=RECIPES)
    make.add_argument("script", type=Path)
    make.add_argument("--out", type=Path, help="default: SCRIPT_RECIPE.py in the current folder")
    refresh = commands.add_parser("refresh", help="rewrite the diffs")
    refresh.add_argument("recipe", nargs="?", choices=RECIPES, help="default: all")
    refresh.add_argument("--variant", type=Path, help="take the recipe's changes from this file")
    args = parser.parse_args()
    try:
        if args.command == "make":
            args.script.stat()  # for a plain message if it is missing
            out, text = args.out or Path(f"{args.script.stem}_{args.recipe}.py"), apply(args.recipe, args.script)
            with open(out, "x", encoding="utf-8") as file:  # never over a variant that may have been edited
                file.write(text)
            print(f"wrote {out}")
        elif args.variant and not args.recipe:
            parser.error("--variant needs the recipe's name")
        else:
            for name in [args.recipe] if args.recipe else RECIPES:
                RECIPES[name].write_text(refreshed(name, args.variant), encoding="utf-8")
                print(f"refreshed {name}")
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
