"""An app, our publisher, and a way to read what reached the broker."""

from datetime import UTC
from uuid import uuid4

from celery import Celery

from anchorbeat.app.stores import open_repository
from anchorbeat.model.entry import Entry, Policy
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.publish.publisher import CeleryPublisher
from anchorbeat.triggers import every_rule
from anchorbeat.triggers.instants import MINUTE

PLANNED = 29_460_000 * MINUTE
STORE = "the store's identity"
EVERY_MINUTE = every_rule("1 minute").bind("", UTC)


class Published(OutgoingMessage):
    """A message, with what `publish` returned for it."""

    result = None

    @property
    def error(self):
        return None if isinstance(self.result, str) else self.result


class Rig:
    def __init__(self, broker, **settings):
        self.app = Celery("rig", set_as_current=False)
        self.app.conf.update({"broker_url": broker, "anchorbeat_store_url": "memory://"} | settings)
        self.repository = open_repository(self.app)
        self.publisher = CeleryPublisher(self.app, "rig", self.repository)

    def task(self, **options):
        def work(first=None, second=None, *, flag=None):
            raise AssertionError("The scheduler only enqueues")

        return self.app.task(work, **{"name": "work", "shared": False, **options})

    def entry(self, name=None, task="work", args=(), kwargs=None, canvas=None, **options):
        name = name or uuid4().hex
        return Entry(name, EVERY_MINUTE, task, args, kwargs or {}, options, Policy(), canvas)

    def publish(self, *entries, run=0):
        planned = PLANNED + run * MINUTE
        messages = [Published(entry, planned, planned) for entry in entries]
        for message, result in zip(
            messages, self.publisher.publish(messages, STORE, planned), strict=True
        ):
            message.result = result
        return messages

    def drain(self, queue="celery"):
        with self.app.connection_for_read() as connection:
            channel = connection.default_channel
            raw = iter(lambda: channel.basic_get(queue, no_ack=True), None)
            return [channel.message_to_python(message) for message in raw]

    def close(self):
        self.publisher.close()
        self.repository.close()
        self.app.close()


def errors(messages):
    return [send.error and send.error.kind for send in messages]
