"""The options and message fields that the fast paths are known to get right.

Each is the same for every run of an entry, or is filled in for each. Any other might differ from
one message to the next, as a header that a later Celery adds could, and must not be copied.
"""

from collections.abc import Mapping
from typing import Any

# Options that only Celery's sender and kombu read, and so that a router may give.
ROUTE = {
    *("queue", "exchange", "exchange_type", "routing_key", "priority", "delivery_mode"),
    *("mandatory", "immediate", "retry", "retry_policy", "serializer", "compression"),
    *("expiration", "headers"),
}
# An entry's options.
OPTIONS = {
    *ROUTE,
    *("expires", "time_limit", "soft_time_limit", "ignore_result", "shadow", "link", "link_error"),
}

# What Celery puts in a message. kombu adds the header "compression".
HEADERS = {
    *("lang", "task", "id", "root_id", "parent_id", "group", "group_index", "shadow", "origin"),
    *("eta", "expires", "retries", "timelimit", "ignore_result", "replaced_task_nesting"),
    *("argsrepr", "kwargsrepr", "stamped_headers", "stamps", "compression"),
}
_PROPERTIES = {"correlation_id", "reply_to"}
_CANVAS = {"callbacks", "errbacks", "chain", "chord"}
_EVENT = {"uuid", "root_id", "parent_id", "name", "args", "kwargs", "retries", "eta", "expires"}

# What kombu makes of that.
_DELIVERY = {*_PROPERTIES, "delivery_mode", "priority", "expiration"}
AMQP_PROPERTIES = {*_DELIVERY, "content_type", "content_encoding", "application_headers"}
REDIS_PROPERTIES = {*_DELIVERY, "body_encoding", "delivery_info", "delivery_tag"}
REDIS_PARTS = {"body", "content-encoding", "content-type", "headers", "properties"}


def cover(message: Any, options: Mapping[str, Any]) -> bool:
    """Whether all is known that Celery has built, and is about to hand to its sender."""
    headers, properties, (_, _, canvas, *more), event = message
    parts = [
        (options, ROUTE),
        (headers, HEADERS),
        (properties, _PROPERTIES),
        (canvas, _CANVAS),
        (event or {}, _EVENT),
    ]
    return not more and all(part.keys() <= known for part, known in parts)
