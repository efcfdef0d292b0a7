import io
import logging

import pytest

from taktd.runtime.logs import LineFormatter, RepeatFilter


class Journal:
    def __init__(self):
        self.now_s, self._stream, self.log = 0.0, io.StringIO(), logging.Logger("test")
        handler = logging.StreamHandler(self._stream)
        handler.setFormatter(LineFormatter(with_priority=True))
        handler.addFilter(RepeatFilter(lambda: self.now_s))
        self.log.addHandler(handler)

    @property
    def lines(self):
        return self._stream.getvalue().splitlines()


@pytest.fixture
def journal():
    return Journal()


def test_a_fault_every_second_for_six_hours_takes_few_lines_and_each_is_counted(journal):
    for journal.now_s in range(6 * 3600):
        journal.log.error("arm failed after %.1f ms", journal.now_s / 7)
    # Pauses of 10, 20 … 2,560 s come to 5,110 s, and four whole hours follow.
    assert len(journal.lines) == 1 + 9 + 4
    assert journal.lines[1] == "<3>arm failed after 1.4 ms (and 9 more like it since it was last logged)"


def test_different_faults_all_show_until_one_place_has_too_many(journal):
    for number in range(1000):
        journal.log.warning("refused key%d", number)
    journal.log.warning("something else")
    assert (len(journal.lines), journal.lines[-1]) == (16 + 1 + 1, "<4>something else")


def test_no_text_makes_a_line_or_an_escape_of_its_own(journal):
    try:
        raise ValueError("a\n<0>ready on \x1b[2J\u2028b")
    except ValueError as error:
        journal.log.exception("%s", error)
    assert journal.lines[0] == r"<3>a\n<0>ready on \x1b[2J\u2028b"
    assert all(line.startswith("<3>| ") and line.isprintable() for line in journal.lines[1:])
