"""PostgreSQL and MariaDB. Unless `durable`, they skip the flushes that only a power cut needs."""

import getpass
import itertools
import signal
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec

from tests.servers.process import Server, find_program

# The tests use whichever driver is installed. CI's oldest set-up has only the second of each pair.
_POSTGRESQL_DRIVER = "psycopg" if find_spec("psycopg") else "psycopg2"
_MYSQL_DRIVER = "pymysql" if find_spec("pymysql") else "MySQLdb"


class _Database(Server):
    def __init__(self, *, durable=False):
        super().__init__()
        self.durable = durable
        self._numbers = itertools.count(1)

    @property
    def url(self):
        """In SQLAlchemy's form. Celery wants `db+` before it."""
        return self.url_of(self.first_database)

    def url_of(self, database):
        return f"{self.scheme}://{self.user}@{self.host}:{self.port}/{database}"

    def new_database(self):
        """Create an empty database, and return its URL."""
        # MariaDB opens a database whose name starts with "test_" to every user.
        name = f"scratch_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url_of(name)

    def execute(self, statement):
        with closing(self.connect()) as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def answers(self):
        try:
            return self.execute("SELECT 1")
        except self.driver().OperationalError:
            return False


class PostgreSQL(_Database):
    scheme, user, first_database = f"postgresql+{_POSTGRESQL_DRIVER}", "postgres", "postgres"
    unprivileged = True
    # Stops at once, as a crash would, but takes the child processes with it.
    stop_signal = signal.SIGQUIT

    def driver(self):
        return import_module(_POSTGRESQL_DRIVER)

    def connect(self, database=first_database):
        place = {"host": self.host, "port": self.port, "dbname": database}
        connection = self.driver().connect(user=self.user, **place)
        connection.autocommit = True
        return connection

    def prepare(self):
        options = f"-D data -U {self.user} --auth=trust --encoding=UTF8 --locale=C --no-sync"
        self.run(self._program("initdb"), *options.split())

    def command(self):
        options = f"-D data -h {self.host} -p {self.port} -k {self.folder}"
        return [self._program("postgres"), *options.split(), f"--fsync={self.durable}"]

    def client(self, program, *arguments):
        """Run one of the client programs, and return what it printed."""
        login = ["-h", self.host, "-p", self.port, "-U", self.user]
        return self.run(self._program(program), *login, *arguments)

    def _program(self, name):
        return find_program(name, "/usr/lib/postgresql/*/bin")


class MariaDB(_Database):
    scheme, user, first_database = f"mysql+{_MYSQL_DRIVER.lower()}", "root", "test"

    def driver(self):
        return import_module(_MYSQL_DRIVER)

    def connect(self):
        return self.driver().connect(
            host=self.host, port=self.port, user=self.user, autocommit=True
        )

    def new_user(self, url, privileges):
        """Return the URL with a user who has these privileges in its database, and no others."""
        name = url.rpartition("/")[2]
        self.execute(f"CREATE USER {name}@'{self.host}'")
        self.execute(f"GRANT {privileges} ON {name}.* TO {name}@'{self.host}'")
        return url.replace(f"{self.user}@", f"{name}@")

    def prepare(self):
        login = "--auth-root-authentication-method=normal"
        self.run(find_program("mariadb-install-db"), *self._options(), login)

    def command(self):
        return [
            find_program("mariadbd"),
            *self._options(),
            f"--bind-address={self.host}",
            f"--port={self.port}",
            f"--socket={self.folder}/mariadb.sock",
        ]

    def client(self, program, *arguments):
        login = ["--no-defaults", "-h", self.host, "-P", self.port, "-u", self.user]
        return self.run(find_program(program), *login, *arguments)

    def _options(self):
        return [
            "--no-defaults",
            f"--user={getpass.getuser()}",
            f"--datadir={self.folder}/data",
            f"--tmpdir={self.folder}",
            "--skip-name-resolve",
            "--innodb-log-file-size=32M",
            f"--innodb-flush-log-at-trx-commit={1 if self.durable else 2}",
        ]
