"""The rules for a log's text: how much of it is kept, where it may be cut, and how a gap is marked."""

import codecs
import re
import string

from msgspec import Struct

from nexus.redaction import without_tokens

DEFAULT_MAX_BYTES = 64 << 20
MAX_TAIL_BYTES = 4 << 20
MAX_PIECE_BYTES = 128 << 10
MAX_TOKEN_BYTES = 16 << 10

_TOKEN_CHARACTERS = (string.ascii_letters + string.digits + "_.-").encode()
_TOKEN_START = re.compile(rb"nx[at]\.|eyJ|(?:n|nx|nx[at]|e|ey)\Z")


class LogLimit(Struct, frozen=True):
    """Of a log that is longer than `size` bytes, the first `head` and the last `tail` bytes are kept."""

    size: int = DEFAULT_MAX_BYTES

    @property
    def tail(self) -> int:
        return min(self.size // 2, MAX_TAIL_BYTES)

    @property
    def head(self) -> int:
        return self.size - self.tail

    @property
    def piece(self) -> int:
        """Return the largest size in bytes of the pieces in which a log is stored and trimmed."""
        return min(self.tail // 8, MAX_PIECE_BYTES)


def settled_length(output: bytes) -> int:
    """Return how much of an unfinished output can be stored without cutting a character or a token in two.

    Tokens are blanked in each part by itself, so a token that was cut would not be recognised.
    """
    end = output[-MAX_TOKEN_BYTES:]
    if token := _TOKEN_START.search(end, len(end.rstrip(_TOKEN_CHARACTERS))):
        return len(output) - len(end) + token.start()
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(end[-3:])
    return len(output) - len(decoder.getstate()[0])


def storable(output: bytes) -> bytes:
    """Return the output as valid UTF-8, with its tokens blanked."""
    return without_tokens(output.decode(errors="replace")).replace("\0", "\ufffd").encode()


def split(text: bytes, size: int) -> list[bytes]:
    """Cut valid UTF-8 into parts of at most `size` bytes, at line breaks where it has any."""
    parts, start = [], 0
    while len(text) - start > size:
        end = text.rfind(b"\n", start, start + size) + 1 or start + size
        while text[end] & 0xC0 == 0x80:  # This byte continues a character.
            end -= 1
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


def notice(sentence: str) -> str:
    """Return a line of our own for a log. Every gap is marked with such a line."""
    return f"[nexus: {sentence}]\n"
