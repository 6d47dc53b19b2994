"""Start the shop with sample data: a worker, beat and the web server. Ctrl-C stops all three."""

import argparse
import os
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import django
from django.core.management import call_command
from django.utils import timezone

PASSWORD = "example"


def add_sample_data() -> None:
    from django.contrib.auth.models import User

    from tenants.models import Tenant

    if User.objects.filter(username="staff").exists():
        return
    User.objects.create_superuser("staff", password=PASSWORD)
    for name, report_time in [("bakery", "day at 6am"), ("teahouse", "monday at 9am, Asia/Tokyo")]:
        tenant = Tenant.objects.get(name=name)
        tenant.owner = User.objects.create_user(name, password=PASSWORD)
        tenant.report_time = report_time
        tenant.trial_ends = timezone.now().replace(second=0, microsecond=0) + timedelta(days=14)
        tenant.save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    address = f"127.0.0.1:{parser.parse_args().port}"
    os.chdir(Path(__file__).parent)
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shopsite.settings")
    django.setup()
    call_command("migrate", verbosity=0)
    add_sample_data()

    from shopsite import celery_app

    # On SQLite the first process to use the queue creates its tables, and two must not both try.
    with celery_app.connection() as connection:
        connection.default_channel.queue_declare("celery")
    celery = [sys.executable, "-m", "celery", "--quiet", "-A", "shopsite"]
    processes = [
        subprocess.Popen(command)
        for command in (
            [*celery, "worker", "--pool=solo", "--without-mingle"],
            [*celery, "beat"],
            [sys.executable, "manage.py", "runserver", "--noreload", address],
        )
    ]
    print(f"Customers sign in at http://{address}/ as bakery or teahouse.")
    print(f"Staff sign in at http://{address}/admin/anchorbeat/entry/ as staff.")
    print(f"Every password is {PASSWORD!r}. Ctrl-C ends the demo.", flush=True)
    with suppress(KeyboardInterrupt):
        processes[-1].wait()
    for process in processes:
        process.terminate()
        process.wait()


if __name__ == "__main__":
    main()
