"""An app that can never remove django-celery-beat."""

from django.db import models


class Subscription(models.Model):
    invoicing = models.OneToOneField("django_celery_beat.PeriodicTask", on_delete=models.PROTECT)
