"""The first line of a script, by which it knows that it is exactly as released."""

import re
import zlib

LINE = re.compile(r"# Checksum of the release: (\S+) [0-9a-f]{8}\n")
PLAIN = "plain"  # the name of a release without recipes


def stamped(source: str, name: str = PLAIN) -> str:
    body = source.partition("\n")[2] if LINE.match(source) else source
    return f"# Checksum of the release: {name} {zlib.crc32(body.encode()):08x}\n{body}"


def release_of(source: str) -> str | None:
    """The name in the stamp, or None if the script has been edited since."""
    line = LINE.match(source)
    return line[1] if line and source == stamped(source, line[1]) else None
