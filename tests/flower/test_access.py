"""Who may look, and who may change something."""

import pytest
from flower import VERSION

from anchorbeat import every
from tests.flower.rig import READS, WRITES, Flower, form_token

pytestmark = pytest.mark.xdist_group("flower")

REQUESTS = [("GET", path) for path in READS + WRITES] + [("POST", path) for path in WRITES]


@pytest.fixture
def untouched(site):
    """Fail the test if the entry "kept" is paused, held, removed or run."""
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


@pytest.mark.parametrize("path", WRITES)
def test_a_forged_post_is_refused(site, untouched, path):
    flower, path = site.flower, f"{path}?name=kept"
    assert flower.request("POST", path).status == 403
    assert flower.post(path, {"_xsrf": flower.token()}).status == 403
    if VERSION >= (2, 2):  # Flower's own check, on top of the token.
        assert flower.post(path, headers={"Sec-Fetch-Site": "cross-site"}).status == 403
        assert flower.post(path, headers={"Origin": "http://other.example"}).status == 403
    flower.request("GET", f"{path}&token={form_token()}")  # This only shows the form.


@pytest.mark.skipif(VERSION < (2, 2), reason="It has no read-only mode")
def test_read_only_mode_shows_no_form_and_takes_no_change(site, untouched):
    flower = Flower(site.project, "schedule", "flower", "--read-only", login="a:b")
    page = flower.get("/schedule/entry", name="kept").text
    assert "Flower is in read-only mode" in page
    assert "<form" not in page
    assert "Add entry" not in flower.get("/schedule").text
    assert {flower.post(f"{path}?name=kept").status for path in WRITES} == {403}
    assert flower.json("/api/schedule/entry", name="kept")["name"] == "kept"


def test_with_no_login_it_refuses_what_flower_refuses(site, untouched):
    flower = Flower(site.project, "schedule", "flower")
    assert flower.get("/api/workers").status == 401
    for path in READS + WRITES:
        is_closed = "/api/" in path or path in WRITES
        assert flower.get(path, name="kept").status == (401 if is_closed else 200)
    assert "FLOWER_UNAUTHENTICATED_API" in flower.get("/schedule/entry", name="kept").text
    assert {flower.post(f"{path}?name=kept").status for path in WRITES} == {401}


def test_an_api_that_was_opened_on_purpose_still_needs_the_token(site, untouched):
    flower = Flower(site.project, "schedule", "flower", FLOWER_UNAUTHENTICATED_API="true")
    assert flower.request("POST", "/schedule/entry/run?name=kept").status == 403
    assert flower.change("pause", "kept").status == 303
    assert flower.json("/api/schedule/entry", name="kept")["entry"]["state"] == "paused"
    assert flower.change("resume", "kept").status == 303
