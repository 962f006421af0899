"""Holding a pool on the fake cluster, where a submission lets virtual time pass at once."""

import contextlib
import pickle
import threading


def copy_of(pool):
    return pickle.loads(pickle.dumps(pool))


@contextlib.contextmanager
def time_stands_still(cluster):
    """Work on a real thread takes no virtual time."""
    over, loop_thread = threading.Event(), cluster.loop_thread
    loop_thread.call(lambda: loop_thread.loop.run_in_executor(None, over.wait))
    try:
        yield
    finally:
        over.set()


def submit_all(cluster, *pairs):
    """The futures for each `(pool, items)`, all submitted at one moment."""
    with time_stands_still(cluster):
        return [[pool.submit(item) for item in items] for pool, items in pairs]


def seen_after(cluster, seconds, look):
    """A list that gets what `look()` gives at that time."""
    seen = []
    cluster.after(seconds, lambda: seen.append(look()))
    return seen


def results(futures):
    return [future.result() for future in futures]
