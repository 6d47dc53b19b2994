"""The Django example, under a real beat and a real worker."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.console.shop import launch_browser
from tests.project import Process, environment, sqlite_broker, wait_for
from tests.servers import free_port

EXAMPLE = Path(__file__).parents[2] / "example_django"

# The example's app, and an entry that uses the ORM in beat's main thread and in a helper.
PROJECT = """
from pathlib import Path
from celery.beat import BeatLazyFunc
from shopsite.celery import app

def count_tenants(caller):
    from django.db import connection
    from tenants.models import Tenant
    if (order := Path(f"drop-{caller}")).exists():
        order.unlink()
        connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")
    return Tenant.objects.count()

@app.task
def echo(value):
    return value

lazy = echo.s(BeatLazyFunc(count_tenants, "lazy"))
app.add_periodic_task(1, lazy, name="count", when=lambda run: count_tenants("when"))
"""


def migrated(project, **variables):
    (project.folder / "proj.py").write_text(PROJECT)
    sqlite_broker(project.folder)
    path = os.pathsep.join(filter(None, [str(EXAMPLE), os.environ.get("PYTHONPATH")]))
    variables |= {"PYTHONPATH": path, "SHOP_DATA": str(project.folder)}
    manage = [sys.executable, EXAMPLE / "manage.py", "migrate"]
    subprocess.run(manage, env=environment(variables), check=True, capture_output=True)
    return variables


def test_the_example_runs_with_no_server(project):
    variables = migrated(project)
    project.worker(**variables)
    project.start("beat", "-lINFO", **variables).wait_for_log("namespace -> 'shop'")
    with closing(sqlite3.connect(project.folder / "shop.sqlite3")) as database:
        results = "SELECT DISTINCT periodic_task_name FROM django_celery_results_taskresult"
        wait_for(lambda: {("import-payments",), ("count",)} <= {*database.execute(results)})
    # This one has no reason of its own to import the task modules, which sets Django up.
    assert '"import-payments"' in project.run("schedule", "history", "--json", **variables).stdout
    assert project.run("schedule", "check", **variables).returncode == 0


def test_the_demo_lets_a_customer_sign_in_and_keeps_an_edit_by_staff(project):
    port, variables = free_port(), os.environ | {"SHOP_DATA": str(project.folder)}
    command = [sys.executable, "-u", EXAMPLE / "demo.py", f"--port={port}"]
    demo = Process(command, project.folder / "demo.log", env=variables | {"PYTHONUNBUFFERED": "1"})
    project.processes.append(demo)
    demo.wait_for_log("Quit the server")
    with sync_playwright() as playwright:
        browser = launch_browser(playwright)

        def press(page, label):
            with page.expect_navigation():
                page.get_by_role("button", name=label, exact=True).press("Enter")

        def sign_in(user, path, button, width):
            size = {"width": width, "height": 740}
            page = browser.new_page(base_url=f"http://127.0.0.1:{port}", viewport=size)
            page.goto(path)
            page.get_by_label("Username").fill(user)
            page.get_by_label("Password").fill("example")
            press(page, button)
            return page

        customer = sign_in("bakery", "/", "Sign in", 360)
        expect(customer.locator("#next")).to_contain_text("06:00")
        customer.get_by_label("Report time").fill("weekday at 9am EST")
        press(customer, "Save")
        expect(customer.locator(".errorlist")).to_contain_text("'America/New_York'")
        customer.get_by_label("Report time").fill("weekday at 9am America/New_York")
        press(customer, "Save")
        expect(customer.locator("#next")).to_contain_text("09:00 E")

        staff = sign_in("staff", "/admin/anchorbeat/entry/?q=bakery", "Log in", 1280)
        staff.get_by_role("link", name="tenant:1:report").click()
        expect(staff.locator("#description")).to_contain_text("Belongs to bakery")
        staff.get_by_role("link", name="Edit").click()
        staff.get_by_label("When").fill("weekday at 11am")
        press(staff, "Save")
        staff.goto("/admin/tenants/tenant/1/change/")
        staff.get_by_label("Name").fill("patisserie")
        press(staff, "Save")
        expect(staff.locator(".messagelist")).to_contain_text("patisserie")
        customer.reload()
        expect(customer.locator("h1")).to_have_text("patisserie")
        expect(customer.locator("#next")).to_contain_text("11:00 E")
        wait_for(
            lambda: (
                staff.goto("/admin/anchorbeat/entry/import-payments/change/")
                and "succeeded" in staff.locator("#past").inner_text()
            )
        )


def test_the_examples_own_tests_pass(project):
    variables = environment({"SHOP_DATA": str(project.folder)})
    command = [sys.executable, "manage.py", "test"]
    done = subprocess.run(command, cwd=EXAMPLE, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "Ran 5 tests" in done.stderr, done.stderr
    assert not (project.folder / "shop.sqlite3").exists()


def test_connections_that_the_database_drops_cost_no_run(
    project, postgres_server, postgres_url, redis_url
):
    server, name = postgres_server, postgres_url.rpartition("/")[2]
    where = {"PGHOST": server.host, "PGPORT": str(server.port), "PGUSER": server.user}
    variables = migrated(project, PGDATABASE=name, SHOP_REDIS_URL=redis_url, **where)
    project.worker(pool="prefork", concurrency=1, **variables)
    beat = project.start("beat", "-lINFO", PGAPPNAME=f"beat {name}", **variables)
    with closing(server.connect(name)) as connection, connection.cursor() as database:

        def rows(query, *values):
            database.execute(query, values)
            return database.fetchall()

        def wait_for_runs_after_now():
            now = datetime.now(UTC)
            imported = "SELECT FROM tenants_paymentimport WHERE start > %s"
            counted = (
                "SELECT FROM django_celery_results_taskresult "
                "WHERE periodic_task_name = 'count' AND result = '3' AND date_created > %s"
            )
            wait_for(lambda: rows(imported, now) and rows(counted, now))

        wait_for_runs_after_now()
        of_beat = "FROM pg_stat_activity WHERE application_name = %s"
        # Between runs, only the store has connections: none of the ORM's is left to go stale.
        wait_for(lambda: not rows(f"SELECT {of_beat} AND query ~ 'tenants_|CLOSE'", f"beat {name}"))
        assert rows(f"SELECT pg_terminate_backend(pid) {of_beat}", f"beat {name}")
        for caller in ("when", "lazy"):  # These lose theirs in the middle of a query.
            order = project.folder / f"drop-{caller}"
            order.touch()
            wait_for(lambda order=order: not order.exists())
        wait_for_runs_after_now()

        spans = """
            SELECT name, count(*) - extract(epoch FROM max("end") - min(start))
            FROM tenants_paymentimport JOIN tenants_tenant ON tenant_id = tenants_tenant.id
            GROUP BY name
        """
        # As many rows as seconds covered: none is missing, and none is there twice.
        wait_for(lambda: dict(rows(spans)) == {"bakery": 0, "teahouse": 0})
    assert "Skipped" not in beat.log
    assert "Unexpected error" not in beat.log
