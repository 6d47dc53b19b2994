"""Amazon SQS: up to ten messages for one queue share a request."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from kombu import Connection

from anchorbeat.model.message import OutgoingMessage
from anchorbeat.publish.connection import BrokerConnection, overlaid

_MOST_MESSAGES = 10
# Every queue and every imitation of SQS takes a request of this size.
_MOST_BYTES = 256 * 1024


class _Waiting(NamedTuple):
    parameters: dict[str, Any]
    size: int
    outgoing: OutgoingMessage | None


class SqsConnection(BrokerConnection):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        # By botocore client and queue URL.
        self._waiting: dict[tuple[Any, str], list[_Waiting]] = defaultdict(list)
        # kombu 5.5 shares these within a process, so ours would have the app's timeouts or give
        # the app ours.
        if isinstance(type(self.channel)._predefined_queue_clients, dict):
            self.channel._predefined_queue_clients = {}
        client_of = self.channel.sqs
        self.channel.sqs = lambda queue=None: self._deferring(client_of(queue=queue))

    def _deferring(self, client: Any) -> Any:
        """Return the client that kombu's channel is given: what it sends is kept for a batch."""
        return overlaid(client, send_message=partial(self._push, client))

    def _push(self, client: Any, QueueUrl: str, **parameters: Any) -> None:
        key, size = (client, QueueUrl), len(repr(parameters).encode())
        # SQS fails a whole request over one message's options, so such a message goes alone.
        is_plain = parameters.keys() <= {"MessageBody", "MessageGroupId", "MessageDeduplicationId"}
        if not is_plain or size + sum(each.size for each in self._waiting[key]) > _MOST_BYTES:
            self._send(key)
        self._waiting[key].append(_Waiting(parameters, size, self.current))
        if not is_plain or size > _MOST_BYTES or len(self._waiting[key]) == _MOST_MESSAGES:
            self._send(key)

    def flush(self) -> None:
        for key in list(self._waiting):
            self._send(key)

    def in_doubt(self) -> list[OutgoingMessage | None]:
        return [each.outgoing for messages in self._waiting.values() for each in messages]

    def survives(self, error: Exception) -> bool:
        response = getattr(error, "response", None)
        if not isinstance(response, dict):
            # botocore checks parameters before it sends anything.
            return type(error).__name__ == "ParamValidationError" or super().survives(error)
        # After a fault of the server's, the message may be in the queue.
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return status < 500 and "Throttl" not in response.get("Error", {}).get("Code", "")

    def _send(self, key: tuple[Any, str]) -> None:
        (client, url), messages = key, self._waiting[key]
        entries = [{"Id": str(n), **each.parameters} for n, each in enumerate(messages)]
        try:
            reply = client.send_message_batch(QueueUrl=url, Entries=entries) if entries else {}
        except Exception as error:
            self.refuse_all((each.outgoing for each in messages), error)
            self._forget(url)
        else:
            for failed in reply.get("Failed", ()):
                detail = f"{failed['Code']}: {failed.get('Message', '')}"
                if not failed["SenderFault"]:
                    raise ConnectionError(detail)
                self.refuse(messages[int(failed["Id"])].outgoing, detail)
        del self._waiting[key]

    def _forget(self, url: str) -> None:
        """The queue may have been deleted. kombu creates it again once it has no URL for it."""
        cache = self.channel._queue_cache
        for name in [name for name, known in cache.items() if known == url]:
            del cache[name]
