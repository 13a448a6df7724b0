"""Mark recipes as released, once tests/recipes shows that they resume exactly.

    python dev/release_recipes.py ewc

A changed recipe gets a new label, so the runs of its earlier version no longer open in it.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))
import recipe  # noqa: E402
from variants.released import REGISTER, digest_of  # noqa: E402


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

    register = json.loads(REGISTER.read_bytes())
    for name in args.recipes:
        digest = digest_of(recipe.read(recipe.RECIPES[name]))
        entry = register.setdefault(name, {"digest": digest, "label": name})
        if entry["digest"] != digest and not args.same_arithmetic:
            entry["label"] = f"{name}@{digest[:6]}"
        entry["digest"] = digest
    text = json.dumps(register, indent=2, sort_keys=True)
    REGISTER.write_text(text + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
