"""Turning runs into Celery messages, and knowing that the broker has them.

Start reading at `publisher`, and go on with `batch`. Calling `apply_async` takes over ten times as
long as the rest of sending a run, so each message takes the first of three paths that gives the
same result:

1. `envelope`: on Redis, when nothing watches the publishing, the JSON text of an earlier message
   with this one's values filled in;
2. `template`: a copy of the message that `apply_async` once built for the same task and options,
   handed to Celery's own sender, which fires the publish signals;
3. `apply_async` itself, whose message `intercept` catches. This is for a task that overrides it,
   for tools such as Sentry that wrap it, and for any option or canvas that the first two are not
   known to get right.

The `*connection` modules batch the messages for each kind of broker. Every use of Celery's and
kombu's publishing internals is in this package.
"""
