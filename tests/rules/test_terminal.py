import pytest

from nexus.runs.text.causes import last_line
from nexus.runs.text.terminal import Screen, as_shown

SHOWN = {
    "\x1b[1;32mok\x1b(B\x1b[m\r\nnext\r\n": "ok\nnext\n",
    "\r 10%|#  |\r 50%|## |\r100%|###|\ndone": "100%|###|\ndone",
    "a long line\rshort\x1b[K\nabc\rX\n": "short\nXbc\n",
    "working |\b/\b-\x1b[2K\x1b[Gdone\n": "done\n",
    "\router 0\n\rinner 0\x1b[A\n\rinner 9\x1b[A\router 1\n\n": "outer 1\ninner 9\n",
    "\x1b]0;title\x07\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\\x1b[2J\x1b[?25l\x07\x9b\tend\x1b": "link\tend",
}


@pytest.mark.parametrize(("output", "shown"), SHOWN.items())
def test_output_is_shown_as_a_terminal_leaves_it_however_it_is_cut(output, shown):
    screen = Screen()

    assert as_shown(output) == "".join(map(screen.feed, output)) + screen.rest() == shown


def test_a_line_without_an_end_is_passed_on_whole():
    screen = Screen()

    assert screen.feed("x" * 100_000) + screen.feed("y\n", 0) == "x" * 100_000 + "y\n"


def test_a_cause_is_the_last_line_as_it_was_left():
    assert last_line("\r 10%|#  |\r\x1b[K\x1b[31mNo such depot\x1b[0m\r\n") == "No such depot"
