"""A fake clock, and threads that a seed schedules. The real code blocks on these as it would on the real ones."""

import collections
import concurrent.futures
import contextlib
import heapq
import itertools
import queue
import random
import types
from typing import ClassVar
from unittest import mock

import greenlet

from omnictl import fanout, ledger, record, transaction
from omnictl.client import connections
from omnictl.deadline import Deadline
from omnictl.gateway import service
from omnictl.replica import gate, machine, ranks, updates


class Broken(BaseException):
    """A guarantee does not hold. It is no Exception, so that the code under test cannot swallow it."""


class Ended(BaseException):
    """Unwinds the threads that are still waiting when a schedule is over."""


def require(holds, promise, *facts):
    if not holds:
        raise Broken(f"{promise}: {', '.join(map(str, facts))}")


class Process:
    """Nothing of a dead one runs again, and what is due in a frozen one waits for the thaw."""

    def __init__(self, name):
        self.name = name
        self.dead = self.frozen = False
        self.deferred = []


class Thread(greenlet.greenlet):
    locks = 0
    #: Counts its waits, so that a timer or a notification for an earlier one is ignored.
    turn = 0
    #: Making a greenlet costs more than most calls do.
    idle: ClassVar[list] = []

    @staticmethod
    def serve(body, args):
        thread = greenlet.getcurrent()
        while True:
            with contextlib.suppress(Ended):
                body(*args)
            thread.turn, thread.locks, thread.process = thread.turn + 1, 0, None
            Thread.idle.append(thread)
            body, args = thread.parent.switch()


class Kernel:
    def __init__(self, seed, log=None):
        self.random = random.Random(seed)
        self.now = 0.0
        self.steps = 0
        #: The chance that a thread loses the processor just before it takes a lock.
        self.preemption = 0.0
        #: What to do before the step of that number.
        self.at_step = {}
        self.outside = Process("outside")
        #: Opens a connection from the running thread's process.
        self.connect = None
        self._log = log
        self._due = []
        self._order = itertools.count()
        self._threads = {}
        self._over = False
        self._main = greenlet.getcurrent()

    def clock(self):
        return self.now

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, *words):
        if self._log is not None:
            self._log.append(f"{self.now:9.4f} {' '.join(' '.join(map(str, words)).split())}")

    def after(self, seconds, process, action, *args):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), process, action, args))

    def spawn(self, process, body, *args, delay=0.0):
        self.after(delay, process, self.begin, process, body, args)

    def begin(self, process, body, args):
        thread = Thread.idle.pop() if Thread.idle else Thread(Thread.serve, self._main)
        thread.process = process
        self._threads[thread] = None
        thread.switch(body, args)

    def thaw(self, process):
        process.frozen = False
        for action, args in process.deferred:  # its threads wake in any order
            self.after(self.random.random() * 1e-4, process, action, *args)
        process.deferred = []

    def block(self, seconds=None, waiters=None):
        """Until the time is up, or `wake` is called on `waiters`."""
        if self._over:
            raise Ended
        thread = greenlet.getcurrent()
        if waiters is not None:
            waiters.append((thread, thread.turn))
        if seconds is not None:
            self.after(seconds, thread.process, self._resume, thread, thread.turn)
        self._main.switch()

    def wake(self, waiters):
        for thread, turn in waiters:
            if thread.turn == turn:
                self.after(self.random.random() * 1e-5, thread.process, self._resume, thread, turn)
        waiters.clear()

    def wait_for(self, ready, waiters, seconds=None):
        end = None if seconds is None else self.now + seconds
        while not (result := ready()) and (end is None or self.now < end):
            self.block(None if end is None else end - self.now + 1e-9, waiters)
        return result

    def run(self, story, limit):
        """Runs until `story`, a thread outside every process, returns."""
        ended = []
        self.spawn(self.outside, lambda: ended.append(story()))
        due, at_step = self._due, self.at_step
        try:
            while not ended:
                if not due or due[0][0] >= limit:
                    raise Broken(f"5: nothing hangs: the story is stuck at {self.now:.0f} s")
                self.now, _, process, action, args = heapq.heappop(due)
                self.steps += 1
                if self.steps in at_step:
                    at_step[self.steps]()
                if process.dead:
                    continue
                if process.frozen:
                    process.deferred.append((action, args))
                else:
                    action(*args)
        finally:
            self._over, self._log = True, None
            for thread in self._threads:
                if thread and thread.process:
                    with contextlib.suppress(Broken, Exception):
                        thread.throw(Ended)

    def _resume(self, thread, turn):
        if thread.turn == turn:
            thread.turn += 1
            thread.switch()


class Condition:
    """No thread is switched out while it holds one, which `wait` checks, so there is nothing to lock."""

    kernel = None

    def __init__(self):
        self._waiters = []

    def __enter__(self):
        thread, kernel = greenlet.getcurrent(), self.kernel
        if type(thread) is Thread:
            if not thread.locks and kernel.preemption and kernel.chance(kernel.preemption):
                kernel.block(kernel.random.random() ** 4 * 0.05)
            thread.locks += 1

    def __exit__(self, *_):
        if type(thread := greenlet.getcurrent()) is Thread:
            thread.locks -= 1

    def notify_all(self):
        if self._waiters:
            self.kernel.wake(self._waiters)

    def wait_for(self, ready, seconds=None):
        require(greenlet.getcurrent().locks == 1, "5: nothing hangs", "a thread waits while it holds a second lock")
        return self.kernel.wait_for(ready, self._waiters, seconds)


class Future:
    def __init__(self):
        self.started = self.ended = False
        self._result = self._exception = None
        self._callbacks = []

    def done(self):
        return self.ended

    def exception(self):
        return self._exception

    def result(self):
        assert self.ended
        if self._exception:
            raise self._exception
        return self._result

    def cancel(self):
        if not (self.started or self.ended):
            self.settle(exception=concurrent.futures.CancelledError())
        return not self.started

    def add_done_callback(self, callback):
        callback(self) if self.ended else self._callbacks.append(callback)

    def settle(self, result=None, exception=None):
        if not self.ended:
            self.ended, self._result, self._exception = True, result, exception
            for callback in self._callbacks:
                callback(self)
        return self


class Queue:
    def __init__(self):
        self._items, self._waiters = collections.deque(), []

    def put(self, item):
        self._items.append(item)
        Condition.kernel.wake(self._waiters)

    def empty(self):
        return not self._items

    def get(self, timeout=None):
        if not Condition.kernel.wait_for(self._items.__len__, self._waiters, timeout):
            raise queue.Empty
        return self._items.popleft()


def repeat(_name, seconds, action, stop, process=None):
    """Surveys would be most of the messages, so what is due every second comes at a quarter of that rate."""
    kernel = Condition.kernel

    def loop():
        while not stop.is_set():
            kernel.block(seconds if seconds > 1 else seconds * (0.2 + kernel.random.random() * 7.6))
            action()

    kernel.spawn(process or greenlet.getcurrent().process, loop)


class Lane:
    """An executor with one thread."""

    def __init__(self, kernel, process):
        self._kernel, self._process = kernel, process
        self._jobs = collections.deque()

    @property
    def busy(self):
        return bool(self._jobs)

    def submit(self, job):
        self._jobs.append((future := Future(), job))
        if len(self._jobs) == 1:
            self._kernel.spawn(self._process, self._work, delay=self._kernel.random.random() * 1e-4)
        return future

    def _work(self):
        while self._jobs:
            future, job = self._jobs[0]
            if not future.ended:
                future.started = True
                try:
                    future.settle(job())
                except Exception as exception:
                    future.settle(exception=exception)
            self._jobs.popleft()


@contextlib.contextmanager
def installed():
    """Puts the fakes under the state machine. They follow `Condition.kernel`."""
    threading = types.SimpleNamespace(Condition=Condition)
    uuid = types.SimpleNamespace(
        uuid4=lambda: types.SimpleNamespace(hex=f"{Condition.kernel.random.getrandbits(64):x}")
    )
    fakes = [
        *((module, "threading", threading) for module in (gate, machine, ranks)),
        (fanout, "queue", types.SimpleNamespace(SimpleQueue=Queue, Empty=queue.Empty)),
        (record, "time", types.SimpleNamespace(time_ns=lambda: int((Condition.kernel.now + 1000) * 1e9))),
        *((module, "uuid", uuid) for module in (ledger, record, transaction, updates, service)),
        (machine, "_POLL_SECONDS", 0.7),
        (connections, "repeat", repeat),
        (connections, "_open", lambda address, *_: Condition.kernel.connect(address)),
    ]
    with contextlib.ExitStack() as stack:
        for module, name, fake in fakes:
            stack.enter_context(mock.patch.object(module, name, fake))
        defaults = Deadline.__init__.__defaults__
        stack.callback(setattr, Deadline.__init__, "__defaults__", defaults)
        Deadline.__init__.__defaults__ = (lambda: Condition.kernel.now,)
        yield
