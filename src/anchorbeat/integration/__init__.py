"""The only user of Celery's and kombu's internals."""
