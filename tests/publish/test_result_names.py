"""django-celery-results learns the entry's name, however its backend is named."""

import pytest

SOURCE = """
import django
from django.conf import settings

settings.configure(INSTALLED_APPS=["django_celery_results"])
django.setup()
from django_celery_results.backends import DatabaseBackend

class OwnBackend(DatabaseBackend): ...

app.conf.result_backend = os.environ["BACKEND"]
app.conf.anchorbeat_store_url = app.conf.broker_url
app.conf.beat_schedule = {"nightly": {"task": "work", "schedule": cron("0 2 * * *")}}

@app.task(name="work")
def work(): ...
"""


@pytest.mark.parametrize(
    "backend", ["django_celery_results.backends:DatabaseBackend", "proj.OwnBackend"]
)
def test_the_backend_may_be_named_by_its_class(project, redis_url, backend):
    project.write(SOURCE, broker=redis_url)
    sent = project.run("schedule", "run", "nightly", BACKEND=backend)
    assert sent.returncode == 0, sent.stderr
    with project.app().connection_for_read() as connection:
        message = connection.default_channel.basic_get("celery", no_ack=True)
    assert message.headers["periodic_task_name"] == "nightly"
