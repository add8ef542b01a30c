"""Threads and locks on virtual time. A thread is a greenlet, which runs until it blocks."""

from math import inf

from greenlet import GreenletExit, getcurrent, greenlet

from simulation.timeline import Timeline, Timer

_LONGEST_WAKING = 0.005  # how long a thread that can run may wait for a core


class Thread:
    ident = None
    _exits = 0
    _timer = _interrupt = _greenlet = None

    def __init__(self, group=None, target=None, name=None, args=(), kwargs=None, *, daemon=None):
        self.name, self.daemon = name, daemon
        self._call = target, args, kwargs or {}
        self._timeline = Timeline.current
        self.process = self._timeline.process
        self._joiners = []

    def start(self):
        timeline = self._timeline
        if not timeline.over:
            self._greenlet = greenlet(self._run, timeline.scheduler)
            self._greenlet.thread = self
            timeline.threads.append(self)
            self.ident = len(timeline.threads)
            self.wake()

    def _run(self):
        target, args, kwargs = self._call
        self._call = None
        try:
            target(*args, **kwargs)
        except BaseException:
            if not self._timeline.over:
                raise
        _wake_all(self._joiners)

    def is_alive(self):
        return self._greenlet is not None and not self._greenlet.dead

    def join(self, timeout=None):
        if self.is_alive():
            _wait(self._joiners, timeout)

    def wake(self):
        timeline = self._timeline
        self._resume_at(timeline.now + timeline.random.random() * _LONGEST_WAKING)

    def _resume_at(self, when):
        if self._timer is not None:
            self._timer.callback = None
        self._timer = self._timeline.add(when, Timer(self.process, self._greenlet.switch))

    def block(self, timeout):
        timeline = self._timeline
        if timeline.over:
            self._exits += 1
            if self._exits % 10 == 0:  # It keeps trying, as for a lock whose holder must be ended first.
                timeline.scheduler.switch()
            raise GreenletExit
        if self._interrupt is None:
            self._timer = None
            if timeout is not None:
                self._resume_at(timeline.now + timeout)
            timeline.scheduler.switch()
        if self._interrupt is not None:
            interrupt, self._interrupt = self._interrupt, None
            raise interrupt

    def interrupt(self, error):
        """Raises `error` where the thread is blocked, or where it next blocks."""
        if self.is_alive():
            self._interrupt = error
            if getcurrent() is not self._greenlet:
                self.wake()

    def kill(self):
        self._greenlet.throw()


class _LoopThread:
    """Stands for the thread of any event loop, and for that of the people."""

    name, ident = "loop", 0

    def wake(self):
        self._is_woken = True

    def block(self, timeout):
        """It may wait a moment for another thread of its process, and for nothing that takes time."""
        timeline, self._is_woken = Timeline.current, False
        if timeline.over:
            raise GreenletExit
        is_brief = timeout is not None and timeout <= _LONGEST_WAKING
        if not is_brief or timeline.random.random() < 0.5:
            while not self._is_woken and timeline.run_a_thread(_LONGEST_WAKING):
                pass
        assert self._is_woken or is_brief, "an event loop is blocked, or a person has to wait"


LOOP_THREAD = _LoopThread()


def current_thread():
    return getattr(getcurrent(), "thread", LOOP_THREAD)


def get_ident():
    return current_thread().ident


class local:
    def __getattr__(self, name):
        return getattr(current_thread(), f"local {id(self)} {name}")

    def __setattr__(self, name, value):
        setattr(current_thread(), f"local {id(self)} {name}", value)


def sleep(seconds):
    current_thread().block(None if seconds == inf else max(0.0, seconds))


def _wait(waiters, timeout):
    """Returns whether the thread was woken before its timeout."""
    thread = current_thread()
    waiters.append(thread)
    try:
        thread.block(None if timeout is None else max(0.0, timeout))
        return thread not in waiters
    finally:
        if thread in waiters:
            waiters.remove(thread)


def _wake_all(waiters):
    while waiters:
        waiters.pop().wake()


class Lock:
    __slots__ = ("_held", "_waiters")

    def __init__(self):
        self._held, self._waiters = False, []

    def acquire(self, blocking=True, timeout=-1):
        while self._held:
            if not blocking or timeout == 0 or not _wait(self._waiters, None if timeout < 0 else timeout):
                return False
        self._held = True
        return True

    __enter__ = acquire

    def release(self, *_):
        if not self._held:
            raise RuntimeError("release unlocked lock")
        self._held = False
        if self._waiters:
            _wake_all(self._waiters)

    __exit__ = release

    def locked(self):
        return self._held


class RLock:
    def __init__(self):
        self._lock, self._owner, self._depth = Lock(), None, 0

    def acquire(self, blocking=True, timeout=-1):
        if self._owner is not getcurrent():
            if not self._lock.acquire(blocking, timeout):
                return False
            self._owner = getcurrent()
        self._depth += 1
        return True

    __enter__ = acquire

    def release(self, *_):
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._lock.release()

    __exit__ = release


class Condition:
    def __init__(self, lock=None):
        self._lock, self._waiters = lock or RLock(), []

    def __enter__(self):
        return self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()

    def wait(self, timeout=None):
        self._lock.release()
        try:
            return _wait(self._waiters, timeout)
        finally:
            self._lock.acquire()

    def notify(self):
        if self._waiters:
            self._waiters.pop(0).wake()

    def notify_all(self):
        _wake_all(self._waiters)


class Event:
    def __init__(self):
        self._is_set, self._waiters = False, []

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        _wake_all(self._waiters)

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        return self._is_set or _wait(self._waiters, timeout)


def run_blocking(coroutine):
    """Runs a coroutine that blocks its thread instead of suspending, so that sync and async code is written once."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a sync function was called on an event loop")
