"""The watchdog looks at a rank's main thread without changing what that thread does."""

import threading
import time
import weakref

from autostage.runtime.worker.stack import main_thread_stack


def test_the_stack_names_the_line_also_in_a_file_with_an_unusual_name():
    seen, done = [], threading.Event()

    def look():
        while not seen or seen[-1].name != "<module>":
            seen[:] = main_thread_stack()
        done.set()

    thread = threading.Thread(target=look)
    code = compile("thread.start()\nwhile not done._flag: pass", 'größe "訓".py', "exec")
    exec(code, {"thread": thread, "done": done})
    thread.join()
    assert (seen[-1].filename, seen[-1].lineno) == ('größe "訓".py', 2)


def test_locals_die_when_their_function_returns():
    """torch's tracer depends on it."""
    done = threading.Event()

    def look():
        while not done.is_set():
            stack = main_thread_stack()
            time.sleep(0.001)
            del stack

    def with_a_guard():
        guard = set()
        time.sleep(0.001)
        return weakref.ref(guard)

    thread = threading.Thread(target=look)
    thread.start()
    try:
        assert all(with_a_guard()() is None for _ in range(100))
    finally:
        done.set()
        thread.join()
