"""The checksum by which a script knows that it may resume without --resume-edited."""

import re
import zlib

from variants.notes import directives

STAMP = re.compile(r'(?m)(?<=^CHECKSUM = b")(\S+) [0-9a-f]{8}(?=")')
PLAIN = "plain"  # the name of a release without recipes


def stamped(source: str, name: str = PLAIN) -> str:
    return STAMP.sub(f"{name} {zlib.crc32(STAMP.sub('', source).encode()):08x}", source)


def is_plain(source: str) -> bool:
    return bool(STAMP.search(source)) and source == stamped(source)


def digest_of(diff: str) -> str:
    changes = [x for x in diff.partition("\n@@")[2].split("\n") if x.startswith(("+", "-"))]
    return f"{zlib.crc32(' '.join(changes).encode()):08x}"


def label_of(diffs: dict[str, str]) -> str | None:
    """A variant's release, if the line `Released: DIGEST LABEL` of each recipe fits its changes."""
    lines = [" ".join(directives(diffs[name], "Released")).partition(" ") for name in sorted(diffs)]
    if [digest for digest, _, _ in lines] != [digest_of(diffs[name]) for name in sorted(diffs)]:
        return None
    return "+".join(label for _, _, label in lines if label) or "+".join(sorted(diffs))
