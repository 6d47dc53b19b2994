"""A heartbeat from a real thread, for a gevent or eventlet worker.

There the tracker is a greenlet, and stands still while a task computes or waits in a C driver.
Its worker would be taken for dead, and the next run would start beside that task.
"""

import _thread
from contextlib import suppress

from celery import Celery

from anchorbeat.app.stores import open_repository
from anchorbeat.model.unpatched import unpatched
from anchorbeat.triggers.instants import SECOND
from anchorbeat.worker.store_link import StoreLink


def start_if_green(app: Celery, store: StoreLink, period: int) -> None:
    start_thread = unpatched("_thread", "start_new_thread")
    if start_thread is _thread.start_new_thread:
        return
    # It has connections of its own, since a green socket belongs to one thread.
    repository, sleep = open_repository(app), unpatched("time", "sleep")

    def patrol() -> None:
        while not store.has_left:
            sleep(period / SECOND)
            with suppress(Exception):  # The tracker reports a store that is away.
                store.heartbeat_if_missed(repository)

    start_thread(patrol, ())
