"""An incremental sync on real processes copies every row once, whatever happens to its runs."""

import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

from tests.project import wait_for

SOURCE = """
import signal, sqlite3

def happens(what):
    try:
        os.remove(what)
    except FileNotFoundError:
        return False
    note(what)
    return True

@every(1, name="{name}", incremental=True, renamed_from={renamed_from!r})
@app.task(name="sync")
def sync():
    run = current_run()
    since = run.last_success_at.timestamp() if run.last_success_at else 0
    database = sqlite3.connect("shop.db", timeout=60)
    with database:
        window = since, run.scheduled_at.timestamp()
        database.execute("INSERT INTO copies SELECT at FROM rows WHERE ? < at AND at <= ?", window)
        if happens("fail"):
            raise OSError("the warehouse is away")
        if happens("die"):
            os.kill(os.getpid(), signal.SIGKILL)
    note("copied")
"""


def test_every_row_is_copied_exactly_once(project, redis_url):
    database = sqlite3.connect(project.folder / "shop.db", timeout=60)
    began = time.time()
    with database:  # A row for every tenth of a second of the next ten minutes.
        database.executescript("CREATE TABLE rows (at); CREATE TABLE copies (at)")
        database.executemany("INSERT INTO rows VALUES (?)", [[began + n / 10] for n in range(6000)])

    def write(name, renamed_from=None):
        source = SOURCE.format(name=name, renamed_from=renamed_from)
        project.write(source, broker=redis_url, backend=redis_url)

    def command(*words):
        result = project.run("schedule", *words)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def catches_up():
        now = time.time()
        wait_for(lambda: any(note["planned"] > now for note in project.notes("copied")))

    def suffers(what):
        (project.folder / what).touch()
        [note] = project.wait_for_notes(what)
        catches_up()
        return datetime.fromtimestamp(note["planned"], UTC).isoformat()

    write("sync")
    project.worker(pool="prefork", concurrency=2)
    beat = project.beat()
    catches_up()
    command("rerun", "sync", suffers("fail"))
    suffers("die")
    # A run by hand while beat is down, which covers the runs that are then caught up.
    beat.kill()
    time.sleep(2)
    command("run", "sync")
    write("orders", renamed_from="sync")
    project.beat()
    catches_up()
    command("run", "orders")
    catches_up()

    command("hold")
    assert "has no gaps" in command("gaps", "orders")
    assert "covered" in command("history", "orders", "--limit", "100")
    with closing(database):
        copies = [at for [at] in database.execute("SELECT at FROM copies ORDER BY at")]
        rows = [at for [at] in database.execute("SELECT at FROM rows WHERE at <= ?", [copies[-1]])]
    assert copies == rows and len(rows) > 50
