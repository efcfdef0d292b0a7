"""The order in which waiting requests run."""

import math

from hypothesis import given
from hypothesis import strategies as st

from taktd.runtime.scheduling.schedule import MAX_WAITING, PATIENCE_MS, Schedule, Waiting


def waiting(name, received_s=0.0, margin_ms=None, budget_ms=math.inf, sender=None):
    return Waiting(name, sender or name, received_s, budget_ms, margin_ms)


def codes(dropped):
    return [(name, error.code) for name, error in dropped]


def test_the_robot_that_runs_out_first_goes_first():
    schedule = Schedule()
    for item in (
        waiting("script"),
        waiting("calm", 0.1, 900),
        waiting("urgent", 0.2, 100),
        waiting("hasty script", 0.3, budget_ms=500),
    ):
        assert schedule.add(item) == []
    assert [schedule.take(0.4)[0] for _ in range(5)] == ["urgent", "hasty script", "calm", "script", None]


def test_a_robot_that_is_always_late_cannot_starve_a_client_without_a_deadline():
    schedule, now_s = Schedule(), 0.0
    schedule.add(waiting("script"))
    while schedule.add(waiting("robot", now_s, margin_ms=0)) == [] and schedule.take(now_s)[0] == "robot":
        now_s += 0.25
    assert now_s == PATIENCE_MS / 1e3


def test_a_full_queue_makes_room_by_what_has_expired_and_never_refuses_a_replacement():
    schedule = Schedule()
    for number in range(MAX_WAITING):
        schedule.add(waiting(f"old {number}", budget_ms=100 if number == 3 else math.inf))
    assert codes(schedule.add(waiting("early", 0.05))) == [("early", "busy")]
    assert codes(schedule.add(waiting("newer", 0.06, sender="old 0"))) == [("old 0", "superseded")]
    assert codes(schedule.add(waiting("later", 0.2))) == [("old 3", "expired")]


@given(
    st.lists(st.none() | st.tuples(st.integers(1, 24), st.none() | st.floats(0, 900), st.floats(0, 900)), max_size=120)
)
def test_every_request_leaves_exactly_once_and_none_runs_after_its_budget(events):
    schedule, sent, left = Schedule(), {}, []
    for number, event in enumerate(events):
        now_s, taken = number / 100, None
        if event is None:
            taken, dropped = schedule.take(now_s)
        else:
            sent[number] = waiting(number, now_s, event[1], event[2], sender=event[0])
            dropped = schedule.add(sent[number])
        left += [name for name, _ in dropped] + [taken] * (taken is not None)
        assert len(schedule) <= MAX_WAITING
        assert taken is None or 1e3 * (now_s - sent[taken].received_s) <= sent[taken].budget_ms
    assert sorted(left + schedule.remove(lambda _: True)) == list(sent)
