"""`Schedule` inside Django's `atomic()`."""

import pytest


def test_on_sqlite(site):
    site.scenarios("migrate", "commit_and_rollback")


@pytest.mark.parametrize("server", ["postgres_url", "pgbouncer_url", "mariadb_url"])
def test_an_open_transaction_delays_neither_beat_nor_other_edits(site, request, server):
    site.configure(request.getfixturevalue(server)).celery("beat")
    site.scenarios(
        "migrate",
        "commit_and_rollback",
        "run_now_outlives_a_rollback",
        "removal_cancels_on_commit",
        "open_transaction",
    )


def test_state_elsewhere_is_written_on_commit(site, redis_url):
    site.configure(CELERY_ANCHORBEAT_STORE_URL=redis_url)
    site.scenarios(
        "migrate", "commit_and_rollback", "run_now_outlives_a_rollback", "removal_cancels_on_commit"
    )


def test_django_db_needs_no_app_and_no_migration(site, postgres_url):
    site.configure(
        postgres_url,
        database={"OPTIONS": {"isolation_level": 4}},  # Serializable.
        INSTALLED_APPS=["django_celery_results"],
        CELERY_ANCHORBEAT_STORE_URL=None,
        CELERY_RESULT_BACKEND="django-db",
    )
    site.scenarios("commit_and_rollback")


def test_django_tenants_through_pgbouncer(site, pgbouncer_url):
    site.needs("django_tenants")
    shared = ["django_tenants", "mytenants", "anchorbeat.contrib.django"]
    own = ["django.contrib.contenttypes"]
    site.configure(
        pgbouncer_url,
        database={"ENGINE": "django_tenants.postgresql_backend"},
        DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
        SHARED_APPS=shared,
        TENANT_APPS=own,
        INSTALLED_APPS=shared + own,
        TENANT_MODEL="mytenants.Client",
        TENANT_DOMAIN_MODEL="mytenants.Domain",
    )
    beat = site.celery("beat")
    site.scenarios("migrate", "tenants")
    assert "ERROR" not in beat.log


def test_a_naive_time_that_has_two_readings_is_refused(site):
    site.configure(USE_TZ=False, CELERY_TIMEZONE="America/Los_Angeles").scenarios("naive_times")
