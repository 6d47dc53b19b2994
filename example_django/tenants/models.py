from django.conf import settings
from django.db import models

from anchorbeat.contrib.django.models import RecurrenceField


class Tenant(models.Model):
    name = models.CharField(max_length=100, unique=True)
    active = models.BooleanField(default=True)
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, blank=True)
    report_time = RecurrenceField(shortest="1 hour", blank=True)
    trial_ends = models.DateTimeField(null=True, blank=True)

    def __str__(self) -> str:
        return self.name


class PaymentImport(models.Model):
    tenant = models.ForeignKey(Tenant, on_delete=models.CASCADE)
    start = models.DateTimeField()
    end = models.DateTimeField()
