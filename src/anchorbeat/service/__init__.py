"""The beat process as Celery runs it. The decisions that it makes are in `anchorbeat.beat`."""
