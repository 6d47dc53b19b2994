"""One queue, which may be away, refuse, lose a message, or deliver it again much later."""

from typing import NamedTuple

from anchorbeat.errors import BrokerUnavailable
from anchorbeat.model import header
from anchorbeat.model.coordination import Survey
from anchorbeat.triggers.instants import to_instant
from tests.beat.rig import NAMESPACE

QUEUE = "celery"


class Message(NamedTuple):
    name: str
    planned: int
    key: str | None
    token: str
    retries: int
    previous: int | None
    task_id: str
    header: header.Header

    @property
    def tag(self):
        return f"{self.token}/{self.retries}"

    @property
    def request(self):
        """It is empty unless a person has sent the run."""
        return self.header.key.request

    @classmethod
    def of(cls, outgoing, store, now, token):
        task_id, previous = outgoing.task_id(NAMESPACE), outgoing.run.previous_at
        fields = header.shared_fields(outgoing, store, now)
        fields |= header.own_fields(outgoing, task_id, token)
        run = outgoing.entry.name, outgoing.planned, outgoing.item_key
        previous = previous and to_instant(previous)
        return cls(*run, token, 0, previous, task_id, header.Header.read(fields))


class Broker:
    def __init__(self, world):
        self._world, self._rng = world, world.rng
        # As RabbitMQ does. Redis waits for its visibility timeout.
        self._requeues_at_once = self._rng.random() < 0.5
        self.queue, self.history, self.results = [], [], set()
        self._unacknowledged = {}
        self.down_until, self.refusing_until = 0, {}

    @property
    def is_down(self):
        return self._world.now < self.down_until

    def connect(self):
        if self.is_down:
            raise BrokerUnavailable("refused")

    def put(self, message):
        self.history.append(message)
        self.queue.append(message)
        if self._rng.random() < 3 * self._world.danger:
            self._lose(self.queue.pop())

    def purge(self):
        while self.queue:
            self._lose(self.queue.pop())

    def take_back(self, messages):
        """Their worker has not acknowledged them, and its connection is gone."""
        for message in messages:
            self._world.seen["stranded message"] += 1
            self._world.runs_with(message).of(message).was_stranded = True
        if self._requeues_at_once:
            self.queue[:0] = messages
        else:
            self._unacknowledged |= {message.tag: message for message in messages}

    def redeliver(self, tags):
        self.connect()
        for message in filter(None, (self._unacknowledged.pop(tag, None) for tag in tags)):
            self._world.seen["restored message"] += 1
            self.queue.insert(0, message)

    def deliver_again(self, most=2):
        """Any message that it has ever had may come once more."""
        for message in self._rng.sample(self.history, min(most, len(self.history))):
            self._world.seen["late copy"] += 1
            self.queue.append(message)

    def survey(self):
        self.connect()
        answers = [(worker.label, [QUEUE]) for worker in self._world.workers if worker.answers]
        return Survey(frozenset(() if self.queue else [QUEUE]), answers)

    def _lose(self, message):
        self._world.seen["lost message"] += 1
        self._world.trace("broker loses", message[:5])
        self._world.runs_with(message).of(message).was_lost = True
