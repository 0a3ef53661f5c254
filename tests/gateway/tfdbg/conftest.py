import signal

import pytest

from tests.support.debugging import Debugged


@pytest.fixture
def start_debugged(site):
    """A real gateway process, and the store behind it."""
    started = []

    def start(**settings):
        started.append(Debugged(site, settings))
        return started[-1]

    yield start
    for debugged in started:
        debugged.close()


@pytest.fixture
def debugged(start_debugged):
    return start_debugged()


@pytest.fixture
def session(tf1):
    # TensorBoard's wrapper takes over Ctrl-C.
    handler = signal.getsignal(signal.SIGINT)
    with tf1.Graph().as_default(), tf1.Session() as session:
        yield session
    signal.signal(signal.SIGINT, handler)
