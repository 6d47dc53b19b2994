"""Asking the broker, the workers and the result backend about runs that nobody has reported."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from typing import Any

from amqp.exceptions import NotFound
from celery import Celery, states
from celery.backends.base import BaseKeyValueStoreBackend, DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu import Connection
from kombu.transport import virtual

from anchorbeat.beat.context import Inspector
from anchorbeat.model.coordination import Survey
from anchorbeat.model.stdlib import T
from anchorbeat.publish.connect import open_connection

_REPLY_SECONDS = 1.0


class CeleryInspector(Inspector):
    def __init__(self, app: Celery) -> None:
        self._app = app

    def survey(self, queues: Collection[str]) -> Survey:
        def ask(connection: Connection, channel: Any) -> Survey:
            is_enabled = self._app.conf.worker_enable_remote_control
            can_ask = bool(is_enabled and connection.supports_exchange_type("fanout"))
            answers = self._active_queues(connection, channel) if can_ask else []
            empty = frozenset(queue for queue in queues if _is_empty(channel, queue))
            return Survey(empty, answers, can_ask)

        return self._with_broker(ask)

    def redeliver(self, tags: Sequence[str]) -> None:
        def restore(connection: Connection, channel: Any) -> None:
            # RabbitMQ does this by itself when a worker's connection closes. On Redis, kombu does
            # it only after the visibility timeout, which is an hour by default.
            for tag in tags if connection.transport.driver_type == "redis" else ():
                channel.qos.restore_by_tag(tag)

        self._with_broker(restore)

    def with_results(self, task_ids: Sequence[str]) -> set[str]:
        backend = self._app.backend
        # An rpc result goes to whoever sent the task, and asking for one would declare a queue.
        if isinstance(backend, DisabledBackend | RPCBackend):
            return set()
        if isinstance(backend, BaseKeyValueStoreBackend):
            # Unlike `get_state`, this does not decode the result, which may be pickled.
            return {each for each in task_ids if backend.get(backend.get_key_for_task(each))}
        return {task_id for task_id in task_ids if backend.get_state(task_id) != states.PENDING}

    def _with_broker(self, action: Callable[[Connection, Any], T]) -> T:
        """Call `action` with a plain channel, since the publisher's own defers its writes."""
        with closing(open_connection(self._app)) as broker:
            connection = broker.connection
            result: T = broker.guarded(lambda: action(connection, connection.channel()))
            return result

    def _active_queues(
        self, connection: Connection, channel: Any
    ) -> list[tuple[str, Collection[str]]]:
        """This is `inspect().active_queues()`, kept off the app's pool, which has no timeouts."""
        mailbox: Any = self._app.control.mailbox(connection)
        mailbox._producer_pool = mailbox.producer_pool = None
        replies = mailbox.multi_call("active_queues", timeout=_REPLY_SECONDS, channel=channel)
        return [
            (worker, {queue["name"] for queue in queues})
            for reply in replies
            for worker, queues in reply.items()
        ]


def _is_empty(channel: Any, queue: str) -> bool:
    if isinstance(channel, virtual.Channel):
        # This adds up Redis's lists for priorities. A passive declare would miss a key prefix.
        return not channel._size(queue)
    try:
        return not channel.queue_declare(queue, passive=True).message_count
    except NotFound:  # RabbitMQ closes the channel over this, and py-amqp opens it again.
        return True
