"""Checks on a run's parameters.

Parameters are stored and served as the bytes that the caller sent. As Python
objects they would round numbers and take many times their size in memory.
"""

import binascii
import codecs
import hashlib
import zlib
from array import array
from contextlib import suppress
from itertools import accumulate

import msgspec

from nexus.errors import InvalidRequest

MAX_NESTING = 128
TOO_DEEP = f"The JSON is nested more than {MAX_NESTING} levels deep."

_PIECE_BYTES = 1 << 20
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_DIGIT_FOR_DIGIT = msgspec.json.Decoder(float_hook=msgspec.Raw)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def check_parameters(document: memoryview) -> None:
    """Check the parameters.

    `document` is already known to be well-formed JSON, apart from the bytes inside its strings.
    """
    if document[0] != ord("{"):
        raise InvalidRequest("The parameters must be a JSON object.")
    openings = position = 0
    while position < len(document):
        try:
            text, used = codecs.utf_8_decode(document[position : position + _PIECE_BYTES])
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"The parameters are not valid UTF-8: {error.reason}.") from None
        position += used  # This stops short of a character that the piece cuts in two.
        openings += text.count("{") + text.count("[")
    if openings > MAX_NESTING and _is_too_deep(document):
        raise InvalidRequest(TOO_DEEP)


def content_hash(document: memoryview) -> str:
    return binascii.b2a_base64(b"%08x" % zlib.crc32(document), newline=False).decode()


def _is_too_deep(document: memoryview) -> bool:
    depth, in_string, escape = 0, False, b""
    for position in range(0, len(document), _PIECE_BYTES):
        piece = document[position : position + _PIECE_BYTES]
        unescaped = (escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if unescaped.endswith(b"\\") else b""
        between_quotes = unescaped.translate(_BRACKETS_AS_STEPS, _NOT_STRUCTURE).split(b'"')
        steps = array("b", b"".join(between_quotes[in_string::2]))
        if max(accumulate(steps, initial=depth)) > MAX_NESTING:
            return True
        depth += sum(steps)
        in_string ^= len(between_quotes) % 2 == 0
    return False


def canonical_digest(document: memoryview, *scope: str | None) -> str:
    """Return a digest that ignores spacing.

    For a document of up to 1 MiB, it also ignores escapes and the order of keys.
    """
    digest = hashlib.blake2b(msgspec.json.encode(scope), digest_size=20)
    if len(document) <= _PIECE_BYTES:
        with suppress(msgspec.DecodeError):  # An integer of thousands of digits raises this, for example.
            document = memoryview(msgspec.json.encode(_DIGIT_FOR_DIGIT.decode(document), order="sorted"))
    digest.update(msgspec.json.format(document, indent=-1))
    return digest.hexdigest()
