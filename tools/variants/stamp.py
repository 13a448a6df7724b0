"""The checksum by which a script knows that it may resume without --resume-edited."""

import re
import zlib

STAMP = re.compile(r'(?m)(?<=^CHECKSUM = b")[0-9a-f]{8}(?=")')


def stamped(source: str) -> str:
    checksum = zlib.crc32(STAMP.sub("", source).encode())
    return STAMP.sub(f"{checksum:08x}", source)
