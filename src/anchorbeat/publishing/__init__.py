"""Turning runs into Celery messages, and knowing that the broker has them.

A message takes the first of three paths that is right for it, and is the same on each:

1. an envelope: on Redis, with nobody listening to publish signals, text that kombu once wrote
   for a similar message, with this one's values filled in;
2. a shape: what `apply_async` once built for the task and options, sent by Celery's own sender;
3. `apply_async` itself, for whatever overrides it or depends on the moment of sending.

Every use of Celery's and kombu's publishing internals is in this package.
"""

from anchorbeat.publishing.publisher import CeleryPublisher

__all__ = ["CeleryPublisher"]
