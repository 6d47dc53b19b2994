"""Who may look, and who may change something."""

import pytest

from anchorbeat import every
from anchorbeat.flower.application import ROUTES
from tests.flower.rig import Flower

pytestmark = pytest.mark.xdist_group("flower")

CHANGES = ("pause", "resume", "run")
READS = [route.reverse() for route in ROUTES if not route.regex.groups]
WRITES = [route.reverse(change) for route in ROUTES if route.regex.groups for change in CHANGES]
REQUESTS = [("GET", path) for path in READS] + [("POST", path) for path in WRITES]


@pytest.fixture
def untouched(site):
    """Fail the test if the entry "kept" is paused or run."""
    site.schedule.add("kept", "shop.report", every("1 day"))
    queued = site.queued()
    yield
    assert (site.schedule.get("kept").state, site.queued()) == ("active", queued)


@pytest.mark.parametrize("login", [None, "ada:guess"])
@pytest.mark.parametrize(("method", "path"), REQUESTS)
def test_every_route_needs_the_login(site, untouched, method, path, login):
    token = site.flower.token()
    form, cookie = {"_xsrf": token}, {"Cookie": f"_xsrf={token}"}
    answer = site.flower.request(
        method, f"{path}?name=kept", form=form, headers=cookie, login=login
    )
    assert answer.status == 401
    assert "kept" not in answer.text


@pytest.mark.parametrize("path", READS)
def test_the_login_opens_every_page(site, path):
    assert site.flower.get(path, name="nightly").status == 200


@pytest.mark.parametrize("change", CHANGES)
def test_a_forged_post_is_refused(site, untouched, change):
    flower, path = site.flower, f"/schedule/entry/{change}?name=kept"
    assert flower.request("POST", path).status == 403
    assert flower.change(change, "kept", _xsrf=flower.token()).status == 403
    assert flower.change(change, "kept", {"Sec-Fetch-Site": "cross-site"}).status == 403
    assert flower.change(change, "kept", {"Origin": "http://other.example"}).status == 403
    assert flower.request("GET", path).status == 405


def test_read_only_mode_shows_no_form_and_takes_no_change(site, untouched):
    flower = Flower(site.project, "schedule", "flower", "--read-only", login="a:b")
    page = flower.get("/schedule/entry", name="kept").text
    assert "Flower is in read-only mode" in page
    assert "<form" not in page
    assert [flower.change(change, "kept").status for change in CHANGES] == [403] * 3
    assert flower.json("/api/schedule/entry", name="kept")["name"] == "kept"


def test_with_no_login_it_refuses_what_flower_refuses(site, untouched):
    flower = Flower(site.project, "schedule", "flower")
    assert flower.get("/api/workers").status == 401
    for path in READS:
        assert flower.get(path, name="kept").status == (401 if "/api/" in path else 200)
    assert "FLOWER_UNAUTHENTICATED_API" in flower.get("/schedule/entry", name="kept").text
    assert [flower.change(change, "kept").status for change in CHANGES] == [401] * 3


def test_an_api_that_was_opened_on_purpose_still_needs_the_token(site, untouched):
    flower = Flower(site.project, "schedule", "flower", FLOWER_UNAUTHENTICATED_API="true")
    assert flower.request("POST", "/schedule/entry/run?name=kept").status == 403
    assert flower.change("pause", "kept").status == 303
    assert flower.json("/api/schedule/entry", name="kept")["entry"]["state"] == "paused"
    assert flower.change("resume", "kept").status == 303


def test_under_oauth_a_stranger_is_sent_to_the_login(site, untouched):
    flower = Flower(site.project, "schedule", "flower", "--auth=ada@example.com", prefix="/f")
    for path in READS:
        assert flower.get(path, name="kept").headers["Location"].startswith("/f/login?")
    token = site.flower.token()
    for path in WRITES:
        form, cookie = {"_xsrf": token}, {"Cookie": f"_xsrf={token}"}
        assert flower.request("POST", f"{path}?name=kept", form=form, headers=cookie).status == 403
