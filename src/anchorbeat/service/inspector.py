"""Asking the broker, the workers and the result backend about runs that nobody has reported."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from amqp.exceptions import NotFound
from celery import Celery, states
from celery.backends.base import BaseKeyValueStoreBackend, DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu import Connection
from kombu.transport import virtual

from anchorbeat.model.members import Survey
from anchorbeat.publish.connect import open_connection

_REPLY_SECONDS = 1.0


class CeleryInspector:
    def __init__(self, app: Celery) -> None:
        self._app = app

    def survey(self, queues: Collection[str]) -> Survey:
        broker = open_connection(self._app)
        connection = broker.connection

        def ask() -> Survey:
            is_enabled = self._app.conf.worker_enable_remote_control
            can_ask = bool(is_enabled and connection.supports_exchange_type("fanout"))
            consumers = self._consumers(connection) if can_ask else {}
            empty = frozenset(queue for queue in queues if _is_empty(connection, queue))
            return Survey(empty, consumers, can_ask)

        try:
            survey: Survey = broker.guarded(ask)
            return survey
        finally:
            broker.close()

    def with_results(self, task_ids: Sequence[str]) -> set[str]:
        backend = self._app.backend
        # An rpc result goes to whoever sent the task, and asking for one would declare a queue.
        if isinstance(backend, DisabledBackend | RPCBackend):
            return set()
        if isinstance(backend, BaseKeyValueStoreBackend):
            with suppress(NotImplementedError):
                keys = list(map(backend.get_key_for_task, task_ids))
                found = backend.mget(keys)
                values = map(found.get, keys) if isinstance(found, Mapping) else found
                return {task_id for task_id, value in zip(task_ids, values, strict=True) if value}
        return {task_id for task_id in task_ids if backend.get_state(task_id) != states.PENDING}

    def _consumers(self, connection: Connection) -> dict[str, frozenset[str]]:
        """This is `inspect().active_queues()`, kept off the app's pool, which has no timeouts."""
        mailbox: Any = self._app.control.mailbox(connection)
        mailbox._producer_pool = mailbox.producer_pool = None
        with connection.channel() as channel:
            replies = mailbox.multi_call("active_queues", timeout=_REPLY_SECONDS, channel=channel)
        consumers = defaultdict(set)
        for reply in replies:
            for worker, queues in reply.items():
                for queue in queues:
                    consumers[queue["name"]].add(worker)
        return {queue: frozenset(workers) for queue, workers in consumers.items()}


def _is_empty(connection: Connection, queue: str) -> bool:
    with connection.channel() as channel:
        if isinstance(channel, virtual.Channel):
            # This adds up Redis's lists for priorities. A passive declare would miss a key prefix.
            return not channel._size(queue)
        try:
            return not channel.queue_declare(queue, passive=True).message_count
        except NotFound:
            return True
