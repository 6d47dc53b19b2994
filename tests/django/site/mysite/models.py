from django.db import models

from anchorbeat.contrib.django.models import RecurrenceField


class Customer(models.Model):
    report = RecurrenceField(shortest="1 day", default="day at 9am", blank=True)
