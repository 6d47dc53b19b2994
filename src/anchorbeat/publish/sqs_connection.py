"""Amazon SQS: up to ten messages for one queue share a request."""

from functools import partial
from typing import Any

from kombu import Connection

from anchorbeat.publish.connection import BrokerConnection, overlaid

_MOST_MESSAGES = 10
# Every queue and every imitation of SQS takes a request of this size.
_MOST_BYTES = 256 * 1024
_PLAIN = {"MessageBody", "MessageGroupId", "MessageDeduplicationId"}


class SqsConnection(BrokerConnection):
    """`unconfirmed` has each message's parameters, under its botocore client and queue URL."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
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
        key = client, QueueUrl
        together = [parameters, *(each for each, _ in self.unconfirmed[key])]
        # SQS fails a whole request over one message's options, so such a message goes alone.
        if not (
            all(each.keys() <= _PLAIN for each in together)
            and len(together) <= _MOST_MESSAGES
            and len(repr(together).encode()) <= _MOST_BYTES
        ):
            self._send(key)
        self.unconfirmed[key].append((parameters, self.current))

    def flush(self) -> None:
        for key in list(self.unconfirmed):
            self._send(key)

    def survives(self, error: Exception) -> bool:
        response = getattr(error, "response", None)
        if not isinstance(response, dict):
            # botocore checks parameters before it sends anything.
            return type(error).__name__ == "ParamValidationError" or super().survives(error)
        # After a fault of the server's, the message may be in the queue.
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return status < 500 and "Throttl" not in response.get("Error", {}).get("Code", "")

    def _send(self, key: tuple[Any, str]) -> None:
        (client, url), messages = key, self.unconfirmed[key]
        entries = [{"Id": str(n), **each} for n, (each, _) in enumerate(messages)]
        try:
            reply = client.send_message_batch(QueueUrl=url, Entries=entries) if entries else {}
        except Exception as error:
            self.refuse_request(key, error)
            # The queue may have been deleted. kombu creates it again once it has no URL for it.
            self.channel._queue_cache.clear()
        else:
            for failed in reply.get("Failed", ()):
                detail = f"{failed['Code']}: {failed.get('Message', '')}"
                if not failed["SenderFault"]:
                    raise ConnectionError(detail)
                self.refuse(messages[int(failed["Id"])][1], detail)
        del self.unconfirmed[key]
