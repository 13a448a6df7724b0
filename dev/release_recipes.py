"""Mark recipes as released, once tests/recipes shows that they resume exactly.

    python dev/release_recipes.py ewc

A changed recipe gets a new label, so the runs of its earlier version need --resume-edited in it.
"""

import argparse
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))
import recipe  # noqa: E402
from variants.notes import directives, notes_of  # noqa: E402
from variants.stamp import digest_of  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipes", nargs="+", choices=recipe.RECIPES, metavar="RECIPE")
    parser.add_argument(
        "--same-arithmetic",
        action="store_true",
        help="keep the label: with the same flags, it trains and acts as before",
    )
    args = parser.parse_args()

    for name in args.recipes:
        diff = recipe.read(recipe.RECIPES[name])
        digest = digest_of(diff)
        old, _, label = (directives(diff, "Released") or [f"{digest} {name}"])[0].partition(" ")
        if old != digest and not args.same_arithmetic:
            label = f"{name}@{digest[:6]}"
        notes = re.sub(r"(?m)^Released: .*", "", notes_of(diff)).rstrip()
        line = f"Released: {digest} {label}".strip()
        text = f"{notes}\n\n{line}\n{diff.removeprefix(notes_of(diff))}"
        recipe.RECIPES[name].write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
