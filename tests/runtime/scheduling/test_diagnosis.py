"""When a model counts as slow, what is blamed, and what is kept about robots."""

import pytest

from taktd.robots import RobotStatus, TaktdError
from taktd.robots.results import Outlier
from taktd.runtime.scheduling.diagnosis import PaceWatch, harmful_throttling, likely_cause
from taktd.runtime.scheduling.tracker import MAX_ROBOTS, RobotTracker
from taktd.telemetry.sensors.conditions import Conditions

FAST = Conditions("MAXN", {"gpu": 50}, {"gpu": 1300, "gpu limit": 1300}, [], None, [])


def paced(*stretches):
    watch = PaceWatch(lambda: FAST)
    for kind, engine_ms, count in stretches:
        for _ in range(count):
            watch.add(kind, engine_ms, now_s=0)
    return watch


def test_only_a_lasting_slowdown_of_like_requests_counts():
    tripled = paced(("small", 100, 20), ("small", 300, 5000))
    assert (tripled.slowdown(1).now_ms, tripled.slowdown(1).best_ms, tripled.slowdown(31)) == (300, 100, None)
    for harmless in (
        [("small", 900, 4)],
        [("large", 300, 20)],
        [("small", 150, 20)],
        [("small", 300, 20), ("small", 100, 5)],
    ):
        assert paced(("small", 100, 20), *harmless).slowdown(1) is None
    assert paced(("tiny", 1, 20), ("tiny", 9, 20)).slowdown(1) is None


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"power_mode": "MODE_30W", "clocks_mhz": {"gpu": 600}}, "changed from MAXN to MODE_30W"),
        ({"throttling": ["thermal"]}, "throttled: thermal"),
        ({"temperatures_c": {"gpu": 97}}, "gpu is at 97 °C"),
        ({"clocks_mhz": {"gpu": 600, "gpu limit": 612}}, "gpu limit clock has fallen from 1300 to 612"),
        ({"other_gpu_processes": [4242]}, "use the GPU: 4242"),
        ({}, "no sensor shows one"),
    ],
)
def test_the_likely_cause(change, phrase):
    assert phrase in likely_cause(Conditions(**vars(FAST) | change), FAST)


def test_a_power_cap_alone_is_no_fault():
    assert harmful_throttling(Conditions(throttling=["power cap", "power brake"])) == ["power brake"]


def test_a_robots_rate_margin_and_trouble():
    tracker, executed = RobotTracker(), []
    tracker.note_request(None, "client 1", "arm", 0)
    for second, count in enumerate([500, 530, 560, 10]):
        status = RobotStatus("left", 30, margin_ms=200, executed=count)
        executed.append(tracker.note_request(status, "client 1", "arm", second / 2)[0])
        tracker.note_answer(status, 250 if second == 1 else 50, second / 2)
    (row,) = tracker.health(2)
    assert executed == [0, 30, 30, 0]
    assert [row[key] for key in ("name", "requests_per_s", "margin_ms", "deadline_misses", "starving")] == [
        "left",
        2,
        -50,
        1,
        True,
    ]
    assert (tracker.health(11)[0]["starving"], tracker.health(62)) == (False, [])
    for number in range(1000):
        tracker.note_request(RobotStatus(str(number)), "client 2", "arm", 3)
    assert len(tracker.health(3)) == MAX_ROBOTS


@pytest.mark.parametrize(
    "entry",
    [
        "left",
        {},
        {"name": "x" * 65},
        {"name": "a", "hz": float("nan")},
        {"name": "a", "executed": 1.5},
        {"name": "a", "episode": True},
    ],
)
def test_a_malformed_status_is_refused(entry):
    with pytest.raises(TaktdError, match="robot"):
        RobotStatus.read(entry, "bad_message")


def test_an_outlier_is_news_once_and_shows_for_30_s_after_it_was_last_seen():
    tracker, pan, lift = RobotTracker(), Outlier("pan", 0, 9, 0, 1, 8), Outlier("lift", 1, 21, 0, 1, 20)
    tracker.note_request(None, "client 1", "arm", 0)
    sightings = [(0, [pan]), (1, [pan]), (10, [pan, lift]), (20, [lift])]
    assert [tracker.note_outliers("client 1", seen, now_s) for now_s, seen in sightings] == [True, False, True, False]
    shown = {
        now_s: [(row["joint"], row["age_s"]) for row in tracker.health(now_s)[0]["outliers"]] for now_s in (39, 41, 51)
    }
    assert shown == {39: [("lift", 19), ("pan", 29)], 41: [("lift", 21)], 51: []}
    assert tracker.note_outliers("client 1", [lift], 51)
