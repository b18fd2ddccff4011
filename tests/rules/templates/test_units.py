from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity as official_parse_quantity

from nexus.templates.units import parse_duration, parse_quantity


@given(
    st.from_regex(r"[0-9]{1,3}(\.[0-9]{1,3})?", fullmatch=True),
    st.sampled_from(["", "n", "u", "m", "k", "M", "G", "T", "P", "Ki", "Mi", "Gi", "Ti", "Pi", "e3", "E-2"]),
)
def test_quantities_agree_with_the_official_client(number, suffix):
    assert parse_quantity(number + suffix) == official_parse_quantity(number + suffix)


def test_an_e_alone_is_exa_and_not_an_exponent():
    assert parse_quantity("2E") == Decimal(2 * 10**18)


@pytest.mark.parametrize(
    "text", ["", "NaN", "-1", "1 Gi", "4GB", "1K", "1e3Mi", "1e999", "9Ei", "\u0663", "1\n", "."]
)
def test_junk_is_not_a_quantity(text):
    with pytest.raises(ValueError, match="quantity"):
        parse_quantity(text)


@pytest.mark.parametrize(("text", "seconds"), [("45s", 45), ("1h30m", 5400), ("1.5h", 5400), ("250ms", 0.25)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "1d", "10", "-5m", "0s", "h", "1h 30m", "9999999999h"])
def test_junk_is_not_a_duration(text):
    with pytest.raises(ValueError, match=r"duration|longer than zero"):
        parse_duration(text)
