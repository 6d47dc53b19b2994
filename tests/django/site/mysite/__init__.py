"""A project whose package does not import its Celery app."""
