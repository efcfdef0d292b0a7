import pytest
from hypothesis import given
from hypothesis import strategies as st

from taktd.runtime.protocols.peers import PLACE_KEPT_S, SPARE_CONNECTIONS, Peer, Peers


def handled_at(arrivals_s, took_s):
    peer, times_s = Peer(3, 0), []
    for now_s in arrivals_s:
        assert peer.hold(print, 100, now_s)
        times_s.append(max(now_s, peer.due_s))
        peer.release()
        peer.charge(took_s, times_s[-1])
    return times_s


def test_a_steady_client_never_waits_and_a_flood_does_until_it_calms_down():
    steady = [tick / 900 for tick in range(9000)]
    assert handled_at(steady, 1e-4) == steady
    times_s = handled_at([1.0] * 2051 + [4.0], 1e-4)
    assert [times_s[index] for index in (50, 1050, 2050, 2051)] == pytest.approx([1, 2, 3, 4])


def test_costly_messages_get_a_quarter_of_the_time():
    assert handled_at([0.0] * 101, 0.01)[-1] == pytest.approx(100 * 0.04 - 0.05)


@pytest.mark.parametrize(("size_bytes", "count"), [(100, 2048), (2**25, 5)])
def test_what_is_held_back_is_bounded(size_bytes, count):
    peer = Peer(3, 0)
    assert [peer.hold(print, size_bytes, 0) for _ in range(3000)].index(False) == count


def test_a_client_that_has_long_been_silent_gives_up_its_place():
    peers = Peers(1)
    for descriptor in (3, 4):
        peers.add(descriptor, 0)
    old, new = peers.by_descriptor.values()
    assert [peers.admit(old, 0), peers.admit(new, PLACE_KEPT_S - 1), peers.admit(new, PLACE_KEPT_S)] == [
        True,
        False,
        True,
    ]


def test_only_the_bytes_since_the_last_whole_message_are_unfinished_and_heartbeats_are_not():
    peer = Peer(3, 0)
    assert peer.unfinished_bytes(50_000) == 50_000
    peer.hold(print, 50_000, 1)
    assert [peer.unfinished_bytes(total) for total in (90_000, 90_100, 90_200, 100_200)] == [0, 0, 0, 10_000]


@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "admit"]), st.integers(0, 5))))
def test_clients_stay_within_their_limit_and_are_never_the_surplus(events):
    peers, admitted = Peers(2), set()
    for descriptor in range(100, 100 + SPARE_CONNECTIONS):
        peers.add(descriptor, 1)
    for action, descriptor in events:
        if action == "add":
            peers.add(descriptor, 0)
        elif action == "remove":
            peers.remove(descriptor)
        elif (peer := peers.by_descriptor.get(descriptor)) and peers.admit(peer, 0):
            admitted.add(peer)
        assert peers.surplus() not in admitted
        assert peers.clients == sum(not peer.is_gone for peer in admitted) <= 2
