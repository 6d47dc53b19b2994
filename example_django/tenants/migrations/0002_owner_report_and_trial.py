import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import anchorbeat.contrib.django.models


class Migration(migrations.Migration):
    dependencies = (
        ("tenants", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    )

    operations = (
        migrations.AddField(
            model_name="tenant",
            name="owner",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="tenant",
            name="report_time",
            field=anchorbeat.contrib.django.models.RecurrenceField(blank=True, shortest="1 hour"),
        ),
        migrations.AddField(
            model_name="tenant",
            name="trial_ends",
            field=models.DateTimeField(blank=True, null=True),
        ),
    )
