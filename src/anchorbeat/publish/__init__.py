"""Turning runs into Celery messages, and knowing that the broker has them.

A message takes the first of three paths that is right for it, and is the same on each:

1. an envelope: on Redis or RabbitMQ, with nobody listening to publish signals, what kombu once
   wrote for a similar message, with this one's values filled in;
2. a template: what `apply_async` once built for the task and options, sent by Celery's own sender;
3. `apply_async` itself, for whatever is not known to be safe on those two (see `known_fields`).

Where `apply_async` is wrapped or overridden, it is always called. But if Celery is then about to
build the template's message with other headers, that goes by the first two (see `stand_ins`).

Every use of Celery's and kombu's publishing internals is in this package.
"""

from anchorbeat.publish.publisher import CeleryPublisher

__all__ = ["CeleryPublisher"]
