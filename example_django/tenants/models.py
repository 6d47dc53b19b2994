from django.db import models


class Tenant(models.Model):
    name = models.CharField(max_length=100, unique=True)
    active = models.BooleanField(default=True)


class PaymentImport(models.Model):
    tenant = models.ForeignKey(Tenant, on_delete=models.CASCADE)
    start = models.DateTimeField()
    end = models.DateTimeField()
