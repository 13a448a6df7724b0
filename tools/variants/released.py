"""Which recipes are the project's own, as tested. Their content says so, and never their name.

released.json gives each a digest of the lines that it changes, and a label. The labels of a
variant's recipes make its stamp, so a run opens only in a variant whose arithmetic is the same.
"""

import hashlib
import json
from pathlib import Path

REGISTER = Path(__file__).with_name("released.json")


def digest_of(diff: str) -> str:
    body = diff.partition("\n@@")[2]
    changes = [line for line in body.split("\n") if line.startswith(("+", "-"))]
    return hashlib.sha256("\n".join(changes).encode()).hexdigest()[:16]


def label_of(diffs: dict[str, str]) -> str | None:
    """The name of a variant's release, or None if any of its recipes is not as released."""
    register = json.loads(REGISTER.read_bytes())
    if any(register.get(name, {}).get("digest") != digest_of(x) for name, x in diffs.items()):
        return None
    labels = [register[name]["label"] for name in sorted(diffs)]
    return "+".join(filter(None, labels)) or "+".join(sorted(diffs))
