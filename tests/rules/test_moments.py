from datetime import datetime, time, timedelta

import pytest

from nexus.cli.moments import is_relative, moment_of


@pytest.mark.parametrize(
    ("text", "clock"), [("04:00", time(4)), ("4:30", time(4, 30)), ("23:59", time(23, 59))]
)
def test_a_time_of_day_is_the_next_such_or_the_last(text, clock):
    now = datetime.now().astimezone()

    ahead, ago = moment_of("--not-before", text), moment_of("--since", text, is_past=True)

    assert ahead.time() == ago.time() == clock
    assert now - timedelta(hours=25) < ago < now < ahead < now + timedelta(hours=25)
    assert is_relative(text)
