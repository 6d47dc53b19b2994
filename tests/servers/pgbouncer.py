"""PgBouncer in transaction mode, in front of every database of a PostgreSQL server."""

from contextlib import closing

from tests.servers.process import Server, find_program


class PgBouncer(Server):
    unprivileged = True

    def __init__(self, postgres):
        super().__init__()
        self._postgres = postgres

    def through(self, url):
        return url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def prepare(self):
        behind = self._postgres
        lines = [
            "[databases]",
            f"* = host={behind.host} port={behind.port} user={behind.user}",
            "[pgbouncer]",
            f"listen_addr = {self.host}",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = any",
            "pool_mode = transaction",
            # So that a client seldom gets the same connection twice running.
            "server_round_robin = 1",
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines))

    def command(self):
        return [find_program("pgbouncer"), "pgbouncer.ini"]

    def answers(self):
        driver, user = self._postgres.driver(), self._postgres.user
        try:
            with closing(driver.connect(host=self.host, port=self.port, user=user)):
                return True
        except driver.OperationalError:
            return False
