"""Logging in through Flower's own handler for Okta, whose address is a setting."""

import json
from http.cookiejar import CookieJar
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlencode, urlsplit
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from anchorbeat import Schedule, every
from tests.flower.rig import READS, WRITES, Flower, form_token
from tests.servers import free_port
from tests.servers.process import HOST


class Provider(BaseHTTPRequestHandler):
    """Vouches for `server.user`. The code and the token are that address."""

    def do_GET(self):
        if self.path == "/v1/userinfo":
            email = self.headers["Authorization"].removeprefix("Bearer ")
            return self.answer({"email": email, "email_verified": True})
        query = dict(parse_qsl(urlsplit(self.path).query))
        back = urlencode({"code": self.server.user, "state": query["state"]})
        self.send_response(302)
        self.send_header("Location", f"{query['redirect_uri']}?{back}")
        return self.end_headers()

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.answer({"access_token": form["code"]})

    def answer(self, data):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(data).encode())


@pytest.fixture
def provider():
    with HTTPServer((HOST, 0), Provider) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_only_an_allowed_user_gets_in_and_a_change_needs_the_token(project, redis_url, provider):
    schedule = Schedule(project.write("", broker=redis_url, backend=redis_url).app())
    schedule.add("kept", "shop.report", every("1 day"))
    port, cookies = free_port(), CookieJar()
    flower = Flower(
        project,
        *("schedule", "flower", "--auth=ada@example.com"),
        "--auth-provider=flower.views.auth.OktaLoginHandler",
        *("--oauth2-key=flower", "--oauth2-secret=secret"),
        f"--oauth2-redirect-uri=http://{HOST}:{port}/f/login",
        port=port,
        prefix="/f",
        FLOWER_OAUTH2_OKTA_BASE_URL=f"http://{HOST}:{provider.server_port}",
    )
    opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(cookies))

    def visit(path, form=None):
        try:
            answer = opener.open(flower.url + path, None if form is None else form.encode())
        except HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.read().decode()

    for path in READS:
        assert flower.get(path, name="kept").headers["Location"].startswith("/f/login?")
    provider.user = "ada@example.com"
    visit("/schedule")  # The login ends on an address that Flower chooses.
    assert ">kept</a>" in visit("/schedule")[1]
    [token] = [urlencode({"_xsrf": each.value}) for each in cookies if each.name == "_xsrf"]
    assert visit("/schedule/entry/pause?name=kept", "")[0] == 403
    assert schedule.get("kept").state == "active"
    assert visit("/schedule/entry/pause?name=kept", f"{token}&token={form_token()}")[0] == 200
    assert schedule.get("kept").pause.by == "ada@example.com"

    cookies.clear(HOST, "/", "user")
    provider.user = "bob@example.com"
    assert visit("/schedule")[0] == 403
    assert {visit(f"{path}?name=kept", token)[0] for path in WRITES} == {403}
