"""Django's own commands for a database: migrate, dumpdata, loaddata, flush and check."""

import pytest

from tests.store.places import database

_ADD = """
from anchorbeat.contrib.django import schedule
schedule.add_many((f"tenant:{n} \\N{GRINNING FACE}", "work", 60) for n in range(3))
schedule.pause("in code", "for now")
"""
_SHOW = """
from anchorbeat.contrib.django import schedule
pause = schedule.get("in code").pause
print("Found", schedule.count(), schedule.count(search="TENANT"), pause and pause.note)
"""
# One process for all, since each start takes a second.
_COMMANDS = """
import django
from django.core.management import call_command as run
django.setup()
"""


@pytest.mark.parametrize("server", ["postgres_url", "mariadb_url"])
def test_a_dump_carries_the_schedule_and_flush_clears_it(site, request, server):
    migrate = "run('migrate', run_syncdb=True)"
    site.python("-c", f"{_COMMANDS}{migrate}{_ADD}run('dumpdata', output='dump.json')")
    site.configure(request.getfixturevalue(server))
    steps = [
        f"{migrate}; run('check', databases=['default']); run('loaddata', 'dump.json')",
        "run('dumpdata', output='again.json'); run('flush', interactive=False)",
        "run('loaddata', 'again.json')",
    ]
    output = site.python("-c", _COMMANDS + "".join(step + _SHOW for step in steps))
    found = [line for line in output.splitlines() if line.startswith("Found")]
    assert found == ["Found 4 3 for now", "Found 1 0 None", "Found 4 3 for now"]
    assert "no issues" in output


def test_a_project_whose_state_is_elsewhere_dumps_no_rows(site):
    site.configure(CELERY_ANCHORBEAT_STORE_URL="memory://")
    assert site.manage("dumpdata", "anchorbeat").strip() == "[]"


def test_either_of_two_roles_may_run_a_migrate_that_has_nothing_to_do(site, postgres_url):
    owner, app = (f"{postgres_url.rpartition('/')[2]}_{role}" for role in ("owner", "app"))
    with database(postgres_url) as execute:
        execute(f"CREATE USER {owner}; CREATE USER {app}; GRANT CREATE ON SCHEMA public TO {owner}")
    site.configure(postgres_url, database={"USER": owner}).manage("migrate")
    with database(postgres_url) as execute:
        execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {app}")
    assert "not checked" not in site.configure(postgres_url, database={"USER": app}).manage(
        "migrate"
    )
    # The app's role has made the tables on first use, and the other has no rights to them.
    with database(postgres_url) as execute:
        execute(f"ALTER FUNCTION anchorbeat_apply_2 OWNER TO {app}")
        for table in ("rows", "counts"):
            execute(f"ALTER TABLE anchorbeat_{table} OWNER TO {app}")
    assert "not checked" in site.configure(postgres_url, database={"USER": owner}).manage("migrate")


def test_migrate_leaves_an_older_format_to_beat_without_a_word(site):
    """A deploy migrates before it starts the new beat, so every upgrade comes this way."""
    script = f"""{_COMMANDS}
from anchorbeat.contrib.django import schedule
from anchorbeat.store.tables import FORMATS
run("migrate", verbosity=0)
repository = schedule._context.repository
repository.put_many(FORMATS, {{"format": "2"}})
run("migrate", verbosity=0)
print("Format", repository.get(FORMATS, "format"))
"""
    assert site.configure().python("-c", script).strip() == "Format 2"
