"""Celery's side. Uses of its internals, and of kombu's, belong here."""
