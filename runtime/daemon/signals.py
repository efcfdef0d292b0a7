"""The signals that the daemon handles, at the times when it cannot: before its handlers are set, and after its end."""

import signal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
RELOAD_SIGNAL = signal.SIGHUP
_ALL = (*STOP_SIGNALS, RELOAD_SIGNAL)


def hold_signals() -> None:
    """Has the kernel keep them until `release_signals`.

    Call it before any thread starts, and start no child meanwhile.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _ALL)


def release_signals() -> None:
    """Lets the signals through. The handlers of those that came meanwhile run now."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ALL)


def ignore_signals() -> None:
    """Python's shutdown puts a handled signal back to its default, which kills. It leaves an ignored one alone."""
    for number in _ALL:
        signal.signal(number, signal.SIG_IGN)
