"""How spreadsheets in various languages write booleans and dates."""

import re
from contextlib import suppress
from datetime import date, datetime

_TRUE = "true t yes y on 1 wahr vrai verdadero verdadeiro vero waar sand sant sann tosi prawda pravda igaz"
_FALSE = "false f no n off 0 falsch faux falso onwaar falsk falskt usann epätosi fałsz nepravda hamis"
TRUTHS = dict.fromkeys(f"{_TRUE} истина ja oui sí sì sim".split(), b"true") | dict.fromkeys(
    f"{_FALSE} ложь nein nej nei nee non não".split(), b"false"
)

DAY_FIRST, MONTH_FIRST = "day-first", "month-first"

_MIDNIGHT = re.compile(r"[ T](0?0:00(:00(\.0+)?)?|12:00(:00)? AM)$")
_YEAR_LAST = re.compile(r"([0-9]{1,2})([./-]) ?([0-9]{1,2})\2 ?([0-9]{4})")
_PLAIN_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d")
_NAMED_FORMATS = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")


def date_readings(text: str) -> dict[str, str]:
    """Return the date as in `2027-01-31`, for each order of day and month in which the text is a date."""
    text, found = _MIDNIGHT.sub("", text.strip()), {}
    if match := _YEAR_LAST.fullmatch(text):
        first, second, year = map(int, match.group(1, 3, 4))
        with suppress(ValueError):
            found[DAY_FIRST] = date(year, second, first).isoformat()
        if match[2] != ".":  # Those who write dates with dots put the day first.
            with suppress(ValueError):
                found[MONTH_FIRST] = date(year, first, second).isoformat()
        return found
    for pattern in (*_PLAIN_FORMATS, *_NAMED_FORMATS):
        with suppress(ValueError):
            day = datetime.strptime(text, pattern).date()  # noqa: DTZ007
            return dict.fromkeys((DAY_FIRST, MONTH_FIRST), day.isoformat())
    return {}
