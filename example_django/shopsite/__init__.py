"""The example shop as a Django project."""

from shopsite.celery import app as celery_app

__all__ = ["celery_app"]
