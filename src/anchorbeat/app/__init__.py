"""What beat, workers and clients all need to know of a Celery app, such as where its store is."""
