"""A real Flower process, and a visitor without a browser."""

import json
import re
import time
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection
from secrets import token_hex
from socket import socket
from typing import NamedTuple
from urllib.parse import urlencode

from anchorbeat.flower.application import ROUTES
from tests.project import wait_for
from tests.servers import free_port
from tests.servers.process import HOST

LOGIN = "ada:lovelace"


def _paths(method):
    """Return every address of ours that takes a method, so that a new route is tested too."""
    routes = [route for route in ROUTES if method in vars(route.target)]
    return [route.regex.pattern.removesuffix("$") for route in routes]


# An operation's page is among the second, although it can be read too.
READS, WRITES = _paths("get"), _paths("post")


def form_token():
    return f"{time.time():010.0f}{token_hex(8)}"


class Answer(NamedTuple):
    status: int
    headers: object
    text: str


class Flower:
    def __init__(self, project, *arguments, login=None, prefix="", port=None, **variables):
        self.port, self.login, self.prefix = port or free_port(), login, prefix
        options = [f"--address={HOST}", f"--port={self.port}"]
        options += [f"--basic-auth={login}"] * bool(login)
        options += [f"--url-prefix={prefix.strip('/')}"] * bool(prefix)
        self.process = project.start(*arguments, *options, **variables).wait_for_log("Visit me")
        wait_for(self._is_listening)  # Flower 2.0 says that before it listens.
        self.url = f"http://{HOST}:{self.port}{prefix}"

    def _is_listening(self):
        with socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def send(self, method, path, *, form=None, headers=(), login=True):
        """Send a request, and return its connection without waiting for the answer."""
        headers = {"Content-Type": "application/x-www-form-urlencoded", **dict(headers)}
        if login := self.login if login is True else login:
            headers["Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
        connection = HTTPConnection(HOST, self.port, timeout=60)
        connection.request(method, self.prefix + path, form and urlencode(form), headers)
        return connection

    def request(self, method, path, **options):
        return answer_on(self.send(method, path, **options))

    def get(self, path, **query):
        return self.request("GET", f"{path}?{urlencode(query)}")

    def json(self, path, **query):
        answer = self.get(path, **query)
        assert answer.status == 200, answer.text
        return json.loads(answer.text)

    def token(self):
        """Return the XSRF token that Flower gives a browser."""
        return re.search("_xsrf=([^;]+)", self.get("/schedule/script").headers["Set-Cookie"])[1]

    def change(self, change, name, headers=(), **form):
        """Submit one of the entry page's forms, as a browser would."""
        return self.post(f"/schedule/entry/{change}?{urlencode({'name': name})}", form, headers)

    def post(self, path, form=(), headers=()):
        token = self.token()
        headers = {"Cookie": f"_xsrf={token}", **dict(headers)}
        form = {"_xsrf": token, "token": form_token(), **dict(form)}
        return self.request("POST", path, form=form, headers=headers)


def answer_on(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())
