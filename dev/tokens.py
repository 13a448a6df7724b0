"""Fail if the scripts' support, or analyze.py, has grown. Joining lines saves no tokens."""

import io
import sys
import tokenize
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIMITS = {  # a file, the line from which it is counted, and its most tokens
    "ppo_gnn_domain.py": ("# The algorithm ends here", 6400),
    "analyze.py": ("", 17_900),
}


def count(source: str) -> int:
    """Names, operators, numbers and strings. A string is one token, whatever it holds."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    total = 0
    depth = 0  # from Python 3.12 on, an f-string comes in parts
    for kind in (tokenize.tok_name[token.type] for token in tokens):
        depth += (kind == "FSTRING_START") - (kind == "FSTRING_END")
        total += depth == 0 and kind in ("NAME", "OP", "NUMBER", "STRING", "FSTRING_END")
    return total


def main() -> None:
    for name, (start, most) in LIMITS.items():
        text = (ROOT / name).read_text(encoding="utf-8")
        tokens = count(text[text.index(start) :])
        if tokens > most:
            sys.exit(f"error: {name} has {tokens:,} tokens that count, and may have {most:,}")


if __name__ == "__main__":
    main()
