"""The pulse looks at the main thread's stack, and the script must not feel that."""

import threading
import weakref

from support.launching import DEADLINE

from safelaunch.handlers.control.pulse import PulseSender


def test_a_function_that_was_looked_at_drops_its_variables_as_it_returns():
    sending, go_on = threading.Event(), threading.Event()

    def function():
        variable = set()
        pulse = PulseSender(lambda _: (sending.set(), go_on.wait(DEADLINE)), int, int)
        assert sending.wait(DEADLINE)
        return pulse, weakref.ref(variable)

    pulse, variable = function()
    alive = variable() is not None
    go_on.set()
    pulse.stop()
    assert not alive
