"""Write the samples of today's format: python -m tests.formats"""

from pathlib import Path
from tempfile import TemporaryDirectory

from anchorbeat.store.tables import FORMAT
from tests.formats.dumps import FILES, dump
from tests.formats.story import live_the_morning
from tests.servers import MariaDB, PostgreSQL, Redis

SERVERS = {"redis": Redis, "sqlite": TemporaryDirectory, "postgres": PostgreSQL, "mariadb": MariaDB}

folder = Path(__file__).with_name(str(FORMAT))
folder.mkdir(exist_ok=True)
for kind, start in SERVERS.items():
    with start() as server:
        url = f"sqlite:///{server}/state.db" if kind == "sqlite" else server.url
        live_the_morning(url)
        (folder / FILES[kind]).write_text(dump(kind, url, server), encoding="utf-8")
    print("Wrote", folder / FILES[kind])
