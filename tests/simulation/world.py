"""Simulated time. Code that blocks has a thread, but only one runs at once, in an order that the seed decides."""

import heapq
import itertools
import math
import random
import threading
from collections import deque
from concurrent.futures import Future

from safelaunch.launcher.clock import Clock

_TICK = 1e-6  # the least that a wait takes, so that rounding cannot stop the time
_MOST_SPINS = 10_000


class Unwinding(BaseException):
    """Ends a blocked thread once the history is over."""


class World:
    """The queue of events. The thread that blocks handles the next ones itself, which saves most switches."""

    def __init__(self, seed):
        self.random, self.now = random.Random(seed), 0.0
        self.current = None  # the task that runs, or None during an event
        self._events, self._order = [], itertools.count()
        self._tasks, self._idle, self._woken = [], [], deque()
        self._main, self._ended, self._error = _Task(), lambda: True, None
        self._closed = False

    def after(self, seconds, action):
        if seconds < math.inf:
            heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def chance(self, share):
        return self.random.random() < share

    def latency(self, mean):
        """Mostly about `mean`, and now and then much more."""
        return self.random.expovariate(1 / mean) * (30 if self.chance(0.02) else 1)

    def run(self, ended):
        """Handle events until `ended()` holds or none is left. Raises what an event or a task has raised."""
        self._ended = ended
        self._switch(self._main)
        if self._error is not None:
            raise self._error

    def spawn(self, work):
        """Run `work`, which may block."""
        if not self._idle:
            self._tasks.append(task := _Task())
            task.thread = threading.Thread(target=self._serve, args=(task,), daemon=True)
            task.thread.start()
            self._idle.append(task)
        task = self._idle.pop()
        task.work = work
        self.wake(task)

    def wake(self, task):
        self._woken.append(task)

    def block(self):
        """Suspend the current task until `wake`."""
        if not self._closed:
            self._switch(self.current)
        if self._closed:
            raise Unwinding

    def close(self):
        self._closed = True
        for task in self._tasks:
            self.current = task
            task.turn.release()
            task.thread.join()

    def _serve(self, task):
        task.turn.acquire()
        while not self._closed:
            try:
                task.work()
            except Unwinding:
                pass
            except BaseException as error:
                self._error = self._error or error
            if not self._closed:
                self._idle.append(task)
                self._switch(task)

    def _switch(self, task):
        self.current = None
        while not self._woken and self._events and self._error is None and not self._ended():
            self.now, _, action = heapq.heappop(self._events)
            try:
                action()
            except BaseException as error:
                self._error = error
        self.current = self._woken.popleft() if self._woken and self._error is None else self._main
        if self.current is not task:
            self.current.turn.release()
            task.turn.acquire()


class _Task:
    def __init__(self):
        self.work = self.thread = None
        self.turn = threading.Lock()
        self.turn.acquire()


class Process:
    """Can be paused and killed. Its events wait for the end of a pause, and are dropped once it is dead."""

    def __init__(self, world):
        self.world, self.alive = world, True
        self._pauses, self._held = 0, []

    @property
    def runs(self):
        return self.alive and not self._pauses

    def after(self, seconds, action):
        self.world.after(seconds, lambda: self._do(action))

    def _do(self, action):
        if self._pauses:
            self._held.append(action)
        elif self.alive:
            action()

    def sleep(self, seconds):
        """On a task of this process."""
        task = self.world.current
        self.after(seconds, lambda: self.world.wake(task))
        self.world.block()

    def pause(self):
        self._pauses += 1

    def resume(self):
        self._pauses -= 1
        held, self._held = self._held, []
        for action in held:
            self._do(action)

    def kill(self):
        self.alive = False


class SimulatedClock(Clock):
    """One agent's loop."""

    def __init__(self, process):
        self._process, self._world = process, process.world
        self._signals, self._signalled_at, self._stop_seconds = [], math.inf, math.inf
        self._task = self._wait = self._error = None
        self._looking, self._spins = False, 0

    def launch(self, main):
        """Run `main` as the agent's thread."""

        def work():
            self._task = self._world.current
            main()

        self._process.after(0, lambda: self._world.spawn(work))

    @property
    def on_agents_thread(self):
        return self._world.current in (None, self._task)

    def now(self):
        return self._world.now

    def until(self, done, seconds=math.inf):
        assert self._world.current is self._task, "only the agent's thread may wait on the clock, and not in a callback"
        if done():
            return True
        if seconds <= 0:
            self._spins += 1
            assert self._spins < _MOST_SPINS, "the agent spins without waiting"
            return False
        self._wait = wait = done, self.now() + seconds
        self._process.after(seconds + _TICK, lambda: self._wait is wait and self._look())
        self._world.block()
        error, self._error, self._spins = self._error, None, 0
        if error is not None:
            raise error
        return bool(done())

    def _look(self):
        self._looking = False
        if self._wait is not None and (self._error or self._wait[0]() or self.now() >= self._wait[1]):
            self._wait = None
            self._world.wake(self._task)

    def _handle(self, callback):
        try:
            callback()
        except Exception as error:  # the real loop lets it out of `until`
            self._error = self._error or error
        if not self._looking:  # as in the real loop, all that is ready comes before the next look
            self._looking = True
            self._process.after(0, self._look)

    def post(self, callback):
        self.later(0, callback)

    def later(self, seconds, callback):
        self._process.after(max(0, seconds), lambda: self._handle(callback))

    def start(self, work):
        future = Future()

        def perform():
            try:
                result = work()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)
            self.post(lambda: None)

        self._process.after(0, lambda: self._world.spawn(perform))
        return future

    @property
    def signals(self):
        return self._signals

    @property
    def hurried(self):
        return self.now() >= self._signalled_at + self._stop_seconds

    def signal(self, number, stop_seconds):
        """A request to stop, with the time that is left for saving."""
        if not self._signals:
            self._signalled_at, self._stop_seconds = self.now(), stop_seconds
            self.later(stop_seconds + _TICK, lambda: None)
        self._signals.append(number)
