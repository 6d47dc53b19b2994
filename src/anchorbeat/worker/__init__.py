"""The worker's side. It is the same for every pool and start method.

A scheduled message goes this way:

1. `guard` takes it from Celery's consumer as a `Received`, and gives the `tracker` a ticket for it.
2. `tracker` asks the store, by the rules in `anchorbeat.runs`, from a `thread` of its own. The
   guard then drops the message or hands it to Celery.
3. When Celery sends the request to its pool, the guard puts `execution.execute` around it.
4. In the pool, that asks the tracker over the `channel` whether it may start, runs the task once
   the store has it as running, and reports how it ended.
"""
