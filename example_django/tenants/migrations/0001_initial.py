from django.db import migrations, models


def sign_up(apps, schema_editor):
    tenant = apps.get_model("tenants", "Tenant")
    for name, active in {"bakery": True, "teahouse": True, "bookshop": False}.items():
        tenant.objects.create(name=name, active=active)


def key():
    return models.BigAutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
    )


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Tenant",
            [
                ("id", key()),
                ("name", models.CharField(max_length=100, unique=True)),
                ("active", models.BooleanField(default=True)),
            ],
        ),
        migrations.CreateModel(
            "PaymentImport",
            [
                ("id", key()),
                ("tenant", models.ForeignKey("tenants.Tenant", on_delete=models.CASCADE)),
                ("start", models.DateTimeField()),
                ("end", models.DateTimeField()),
            ],
        ),
        migrations.RunPython(sign_up, migrations.RunPython.noop),
    )
