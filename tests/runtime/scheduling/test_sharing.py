"""Policies and background work on one device, on a made-up clock."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taktd.engines.stepping import Step, StepTimes
from taktd.runtime.scheduling.schedule import MAX_WAITING, Forecast, Schedule, Waiting


@dataclass(eq=False)
class Work:
    sender: str
    sent_s: float
    steps_s: list


class Device:
    """Robots ask at fixed times. Background clients ask again as soon as they are answered."""

    def __init__(self):
        self.schedule, self.now_s, self._arrivals, self._numbers = Schedule(), 0.0, [], itertools.count()
        self.latencies_s, self.used_s, self.errors, self._again = defaultdict(list), Counter(), [], {}

    def send(self, sender, at_s, steps_s, margin_ms=None, budget_ms=math.inf, **options):
        work = Work(sender, at_s, list(steps_s))
        waiting = Waiting(work, sender, at_s, budget_ms, margin_ms, sender, next_step_s=steps_s[0], **options)
        heapq.heappush(self._arrivals, (at_s, next(self._numbers), waiting))

    def robot(self, name, period_s, steps_s, until_s, start_s=0.0):
        for count in range(int((until_s - start_s) / period_s)):
            self.send(name, start_s + count * period_s, steps_s, margin_ms=300, robot=name)

    def saturate(self, name, steps_s, start_s=0.0):
        self._again[name] = steps_s
        self.send(name, start_s, steps_s, background=True)

    def run(self, until_s):
        while self.now_s < until_s:
            while self._arrivals and self._arrivals[0][0] <= self.now_s:
                self._drop(self.schedule.add(heapq.heappop(self._arrivals)[2]))
            work, dropped = self.schedule.take(self.now_s)
            self._drop(dropped)
            if work is None:
                self.now_s = min(self.now_s + 0.02, self._arrivals[0][0] if self._arrivals else math.inf)
                continue
            self.now_s += (took_s := work.steps_s.pop(0))
            self.used_s[work.sender] += took_s
            if work.steps_s:
                self.schedule.put_back(took_s, "stage", work.steps_s[0])
                continue
            self.schedule.finish(took_s, self.now_s)
            self.latencies_s[work.sender].append(self.now_s - work.sent_s)
            if work.sender in self._again:
                self.saturate(work.sender, self._again[work.sender], self.now_s)
        return self

    def _drop(self, dropped):
        self.errors += [(work.sender, error.code, self.now_s, str(error)) for work, error in dropped]


@settings(max_examples=40)
@given(st.lists(st.lists(st.floats(0.002, 0.079), min_size=1, max_size=6), min_size=1, max_size=4))
def test_background_work_that_fits_costs_a_regular_robot_nothing(clients):
    device = Device()
    device.robot("robot", 0.1, [0.01, 0.01], until_s=6)
    for number, steps_s in enumerate(clients):
        device.saturate(f"client {number}", steps_s, start_s=0.001)
    device.run(6)
    assert max(device.latencies_s["robot"]) == pytest.approx(0.02)
    assert not device.errors
    assert all(device.latencies_s[f"client {number}"] for number in range(len(clients)))


def test_a_request_that_nobody_foresaw_waits_for_one_step():
    device = Device()
    device.saturate("encoder", [0.03] * 50)
    device.send("script", 0.301, [0.01])
    assert device.run(1).latencies_s["script"] == [pytest.approx(0.039)]


def test_an_urgent_robot_gets_in_between_another_policys_steps_unless_they_share_buffers():
    for exclusive, expected_s in ((None, 0.06), ("gpu model", 0.86)):
        device = Device()
        device.send("script", 0, [0.1] * 10, exclusive=exclusive)
        device.send("robot", 0.15, [0.01], margin_ms=200, exclusive=exclusive)
        assert device.run(2).latencies_s["robot"] == [pytest.approx(expected_s)]


def test_work_that_can_never_fit_is_told_so_and_holds_nothing_up():
    device = Device()
    device.robot("robot", 0.1, [0.02], until_s=4)
    device.send("long", 0.45, [0.001, 0.09], background=True)
    device.send("hasty", 0.45, [0.09], budget_ms=500, background=True)
    device.saturate("short", [0.01], start_s=0.5)
    device.run(4)
    assert [error[:2] for error in device.errors] == [("hasty", "no_room"), ("long", "no_room")]
    assert device.errors[1][2] < 1.6
    assert "'stage' takes 90.0 ms, and policy requests leave gaps of at most 80.0 ms" in device.errors[1][3]
    assert max(device.latencies_s["robot"]) == pytest.approx(0.02)
    assert device.used_s["short"] > 2


def test_background_work_outwaits_one_slow_policy_request_and_a_robot_that_has_stopped():
    device = Device()
    device.send("script", 0, [0.5] * 6)
    device.send("patient", 0.1, [0.2], background=True)
    device.robot("robot", 0.1, [0.02], start_s=5, until_s=6)
    device.send("long", 5.85, [0.5], background=True)
    device.run(8)
    assert not device.errors
    assert device.latencies_s["patient"] == [pytest.approx(3.1)]
    assert device.latencies_s["long"][0] < 1


def test_background_clients_get_equal_time_whatever_their_requests():
    device = Device()
    for name, steps_s in {"long": [0.2] * 40, "tiny": [0.001], "other": [0.001], "many": [0.005] * 30}.items():
        device.saturate(name, steps_s)
    shares = device.run(20).used_s
    assert min(shares.values()) > 0.45 * max(shares.values())
    assert max(device.latencies_s["tiny"]) < 0.25


def test_a_flood_in_the_background_leaves_the_policies_their_places():
    device = Device()
    for number in range(3 * MAX_WAITING):
        device.send(f"client {number}", 0, [0.01], background=True)
    device.send("robot", 0, [0.01])
    device.run(1)
    assert Counter(error[1] for error in device.errors) == {"busy": 2 * MAX_WAITING}
    assert device.latencies_s["robot"] == [0.01]


def test_a_request_under_way_is_not_replaced_but_is_dropped_once_its_client_has_given_up():
    device = Device()
    for at_s in (0, 0.15, 0.25):
        device.send("robot", at_s, [0.1] * 4, margin_ms=0)
    device.send("script", 1, [0.1] * 50, budget_ms=250)
    device.run(3)
    assert device.latencies_s["robot"] == pytest.approx([0.4, 0.55])
    assert [error[:2] for error in device.errors] == [("robot", "superseded"), ("script", "expired")]
    assert device.used_s["script"] == pytest.approx(0.3)


def test_the_forecast_overlooks_one_stray_and_a_robot_that_waits_on_the_same_connection():
    forecast = Forecast()
    for now_s in (0, 0.5, 1, 1.01, 1.51, 2.01):
        forecast.note_request("robot", "its own", now_s)
    assert forecast.room_s(2.11, "another") == pytest.approx(0.4)
    assert forecast.room_s(2.11, "its own") == math.inf
    assert [forecast.room_s(now_s, "another") for now_s in (2.52, 2.9, 3.1)] == [0, 0.002, math.inf]


def test_a_step_that_was_slow_for_a_while_gets_another_chance():
    times, step = StepTimes(), Step("stage")
    for seconds in (0.9, 0.1, 0.1, 0.9):
        times.add(step, seconds)
    assert times.expected_s(step) == 0.1
    times.add(step, 0.9)
    assert times.longest() == ("stage", 0.9)
    times.reset_to_fastest()
    assert times.expected_s(step) == 0.1
