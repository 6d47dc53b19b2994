"""A project's own tests and checks, with the app installed."""

import pytest
from sqlalchemy import create_engine, inspect
from sqlalchemy.pool import NullPool

from tests.django.conftest import SITE


def test_the_fields_and_the_admin(site):
    site.configure(WITH_ADMIN=True, ADD_WHEN_READY=True)
    cases = [f"mysite.{part}_cases" for part in ("clean", "field", "admin")]
    assert "Ran 26 tests" in site.manage("test", *cases)
    assert not (site.folder / "site.db").exists()


@pytest.mark.parametrize("server", ["postgres_url", "mariadb_url"])
def test_tests_leave_the_real_database_alone(site, request, server):
    url = request.getfixturevalue(server)
    site.configure(url, ADD_WHEN_READY=True)
    assert "Ran 8 tests" in site.manage("test", "mysite.clean_cases", "--noinput")
    assert inspect(create_engine(url, poolclass=NullPool)).get_table_names() == []


def test_pytest_django_leaves_the_real_store_alone(site, redis_server, redis_url):
    site.needs("pytest_django")
    site.configure(CELERY_ANCHORBEAT_STORE_URL=redis_url, ADD_WHEN_READY=True)
    (site.folder / "pytest.ini").touch()
    cases = [SITE / "mysite" / f"{part}_cases.py" for part in ("clean", "pytest")]
    assert "14 passed" in site.python("-m", "pytest", "-c", "pytest.ini", "--noconftest", *cases)
    with redis_server.client(int(redis_url.rpartition("/")[2])) as client:
        assert client.dbsize() == 0


def test_check_reports_mistakes_with_no_server(site):
    entries = {
        "typo": {"task": "wrok", "schedule": 60},
        "too many": {"task": "work", "schedule": 60, "args": [1, 2]},
    }
    report = site.configure(CELERY_BEAT_SCHEDULE=entries).manage("check")
    assert "(anchorbeat.W002) Entry 'typo': no task is named 'wrok'" in report
    assert "(anchorbeat.W001) Entry 'too many': the arguments do not fit" in report
    assert "2 issues" in report
    assert not (site.folder / "site.db").exists()
