"""Times pages of the example's admin on the store of the project in a folder. Prints JSON."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import urlencode

import django

from benchmarks.features import time_pages


def address_of(page, query):
    path = {"overview": "", "entry": f"{query.get('name')}/change/"}.get(page, f"{page}/")
    return f"/admin/anchorbeat/entry/{path}?{urlencode(query)}"


def main(folder, pages):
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

    def fetch(address, form=None):
        if form:
            address = client.post(address, form).headers["Location"]
        answer = client.get(address)
        assert answer.status_code == 200 and b"It failed" not in answer.content
        return answer.content.decode()

    return time_pages(pages, fetch, address_of)


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], json.loads(sys.argv[2]))))
