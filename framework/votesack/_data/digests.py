"""What a log holds in place of an answer in free text. Equal answers have equal digests."""

import hashlib
import re
import zlib

from votesack._data.loose import loose_form

_DIGEST = re.compile(r"digest:(?P<checksum>[0-9a-f]{8})[0-9a-f]{8}")


def checksum_of(label: str) -> int:
    """32 bits to draw lots with. They are the same for an answer's loose spellings, and for its digest."""
    if found := _DIGEST.fullmatch(label):
        return int(found["checksum"], 16)
    return zlib.crc32(loose_form(label).encode(errors="replace"))


def digest_of(label: str) -> str:
    spelling = hashlib.blake2b(label.encode(errors="replace"), digest_size=4).hexdigest()
    return f"digest:{checksum_of(label):08x}{spelling}"


def is_digest(label: str) -> bool:
    return bool(_DIGEST.fullmatch(label))
