from dataclasses import replace

import numpy as np
import pytest

from support.control import facts, free
from taktd.robots import RequestError
from taktd.robots.control.binding import Binding
from taktd.robots.control.inputs import History


def history_at(ticks, *, length=2, hz=30, times_s=None):
    binding, history = Binding(replace(facts(), history=length), free("pan"), hz), History()
    for tick in range(ticks + 1):
        history.add(
            {"state": np.array([tick]), "task": f"task {tick}"}, binding, times_s[tick] if times_s else tick / hz
        )
    stacked = history.stacked(binding)
    assert stacked["task"] == f"task {ticks}"
    return stacked["state"].ravel().tolist()


def test_f16_the_first_is_repeated_and_later_ones_are_consecutive():
    assert [history_at(0), history_at(8), history_at(1, length=3)] == [[0, 0], [7, 8], [0, 0, 1]]


def test_a_faster_robots_ticks_are_a_row_apart_and_a_slower_ones_are_rows():
    assert [history_at(20, length=3, hz=90), history_at(20, hz=10)] == [[14, 17, 20], [19, 20]]


def test_what_came_before_a_stall_is_not_the_previous_tick():
    assert history_at(2, times_s=[0, 0.03, 5]) == [2, 2]


def test_a_late_tick_does_not_pass_for_fast_motion_nor_a_hasty_one_for_none():
    assert history_at(2, times_s=[0, 0.033, 0.3]) == [2, 2]
    assert 55 < history_at(100, times_s=[tick / 1000 for tick in range(101)])[0] < 75


def test_jpeg_files_are_refused():
    with pytest.raises(RequestError, match="not JPEG"):
        History().add({"top": b"\xff\xd8"}, Binding(replace(facts(), history=2), free("pan")), 0)
