import json
import uuid
from itertools import islice
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus.errors import InvalidRequest
from nexus.runs import payloads
from nexus.runs.ids import run_ids

tricky_text = st.text('[]{}"\\é€ a', max_size=8)
json_values = st.recursive(
    st.none() | tricky_text,
    lambda inner: st.lists(inner) | st.dictionaries(tricky_text, inner),
    max_leaves=20,
)


def depth_of(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


@given(json_values, st.integers(4, 12))
def test_nesting_is_measured_exactly_wherever_the_pieces_are_cut(value, piece_bytes):
    document = memoryview(json.dumps({"value": value}, ensure_ascii=False).encode())
    depth = 1 + depth_of(value)

    with patch.multiple(payloads, _PIECE_BYTES=piece_bytes, MAX_NESTING=depth):
        payloads.check_parameters(document)
    too_low = patch.multiple(payloads, _PIECE_BYTES=piece_bytes, MAX_NESTING=depth - 1)
    with too_low, pytest.raises(InvalidRequest, match="nested"):
        payloads.check_parameters(document)


def test_the_content_hash_is_the_protocols():
    assert payloads.content_hash(memoryview(b'{"a":1}')) == "NTYxYmFjYWY="


def test_run_ids_are_distinct_version_4_uuids():
    ids = list(islice(run_ids(), 2000))

    assert len(set(ids)) == 2000
    assert all(str(uuid.UUID(each, version=4)) == each for each in ids)
