"""Times the example's admin on the store of the project in a folder. Prints JSON."""

import json
import os
import re
import sys
import time
from pathlib import Path
from statistics import median

import django

PAGES = {
    "list": "",
    "later page": "?after=entry-9",
    "failing": "?health=failing",
    "search": "?q=y-9999",
    "last page": "?last=1",
    "entry": "entry-4/change/",
    "next runs": "next/",
    "hold": "hold/",
}
# Each is applied to all the matches of this search, which are 1,111 of 100,000 entries.
BULK_OPERATIONS, BULK_SEARCH = ("pause", "resume", "run", "cancel", "remove"), "entry-12"


def main(folder):
    sys.path[:1] = [str(Path(__file__).parents[1] / "example_django"), folder]
    os.environ.update(DJANGO_SETTINGS_MODULE="shopsite.settings", SHOP_DATA=folder)
    from django.conf import settings
    from proj import app

    settings.DEBUG = False
    settings.CELERY_ANCHORBEAT_NAMESPACE = app.main
    settings.CELERY_ANCHORBEAT_STORE_URL = app.conf.result_backend
    settings.CELERY_BROKER_URL = app.conf.broker_url
    django.setup()
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import Client

    call_command("migrate", verbosity=0)
    client = Client(headers={"host": "localhost"})
    client.force_login(User.objects.create_superuser("admin"))

    def fetch(path):
        began = time.perf_counter()
        assert client.get(f"/admin/anchorbeat/entry/{path}").status_code == 200
        return (time.perf_counter() - began) * 1e3

    def press(operation):
        address = f"/admin/anchorbeat/entry/{operation}/?all=1&search={BULK_SEARCH}"
        token = re.search(r'name="token" value="(\w+)"', client.get(address).content.decode())[1]
        began = time.perf_counter()
        answer = client.post(address, {"token": token})
        took = (time.perf_counter() - began) * 1e3
        assert b"It failed" not in client.get(answer.headers["Location"]).content
        return took

    figures = {f"{name} ms": median(map(fetch, [path] * 7)) for name, path in PAGES.items()}
    return figures | {f"bulk {operation} ms": press(operation) for operation in BULK_OPERATIONS}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
