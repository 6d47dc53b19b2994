"""Opening the right connection for the app's broker, with timeouts that fit the lease."""

from typing import Any

from celery import Celery
from kombu import Connection

from anchorbeat.errors import BrokerUnavailable, InvalidSetting
from anchorbeat.model.message import describe_error
from anchorbeat.publish.amqp_connection import AmqpConnection
from anchorbeat.publish.connection import TIMEOUT, BrokerConnection
from anchorbeat.publish.redis_connection import RedisConnection
from anchorbeat.publish.sqs_connection import SqsConnection

_SOCKET_TIMEOUTS = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}


def open_connection(app: Celery) -> BrokerConnection:
    try:
        connection = app.connection_for_write(connect_timeout=TIMEOUT, heartbeat=0)
        connection.as_uri()
    except (ValueError, TypeError, KeyError):  # What they say may quote a password.
        raise InvalidSetting(
            "broker_url cannot be read. Write SCHEME://USER:PASSWORD@HOST:PORT/PATH with a scheme "
            "that kombu has, and percent-encode any of / ? # @ in the password."
        ) from None
    try:
        kind = _tune(connection)
        # Each address is tried once. Retrying is the engine's job: it has a lease to keep.
        retries = max(len(connection.alt) - 1, 0)
        connection.ensure_connection(max_retries=retries, interval_start=0, interval_step=0)
        return kind(connection)
    except Exception as error:
        connection.collect()
        raise BrokerUnavailable(f"{connection.as_uri()}: {describe_error(error)}") from None


def _tune(connection: Connection) -> type[BrokerConnection]:
    options: dict[str, Any] = connection.transport_options
    options["max_retries"] = 0
    families = {base.__module__ for base in connection.get_transport_cls().__mro__}
    if "kombu.transport.pyamqp" in families:
        # Its own confirms would be awaited one by one.
        options["confirm_publish"] = False
        return AmqpConnection
    if "kombu.transport.redis" in families:
        # A retry inside the client would repeat a token, and so run a task twice.
        options.update(_SOCKET_TIMEOUTS, retry_on_timeout=False)
        options["sentinel_kwargs"] = {**(options.get("sentinel_kwargs") or {}), **_SOCKET_TIMEOUTS}
        is_plain = connection.get_transport_cls().__module__ == "kombu.transport.redis"
        return RedisConnection if is_plain else BrokerConnection
    if "kombu.transport.SQS" in families:
        # botocore would wait a minute for each reply, and then send the same message again.
        options["client-config"] = {
            **(options.get("client-config") or {}),
            "connect_timeout": TIMEOUT,
            "read_timeout": TIMEOUT,
            "retries": {"total_max_attempts": 1},
        }
        return SqsConnection
    return BrokerConnection
