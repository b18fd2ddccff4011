"""Makes a result that Python wrote valid JSON, for an export."""

import re

_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)')


def with_constants_quoted(document: str) -> str:
    """Quote the `NaN` and `Infinity` that Python writes and JSON lacks.

    As strings they keep their meaning.
    """
    if "NaN" not in document and "Infinity" not in document:
        return document
    return _STRING_OR_CONSTANT.sub(lambda match: f'"{match[1]}"' if match[1] else match[0], document)
