"""What the pages and the API say."""

import html
import re
from select import select

import pytest

from anchorbeat import every
from anchorbeat.app.stores import open_repository
from anchorbeat.store.tables import RECEIPTS
from tests.flower.rig import Flower, answer_on, form_token

pytestmark = pytest.mark.xdist_group("flower")


def links(page, start):
    found = map(html.unescape, re.findall(r'href="([^"#]*)', page))
    return [link for link in found if link.startswith(start)]


def test_a_missing_scheduler_is_announced_on_both_pages(site):
    for path in ("/schedule", "/schedule/entry"):
        assert "No scheduler is running" in site.flower.get(path, name="nightly").text


def test_the_api_gives_what_the_command_line_prints(site):
    site.schedule.add("json", "shop.report", every("1 year", args=[1]))
    answer = site.flower.json("/api/schedule", search="JSON")
    assert answer["entries"] == [site.schedule.get("json").to_json()]
    assert (answer["status"]["healthy"], answer["counts"]["declared"]) == (False, 1)
    assert answer["next_after"] is None
    runs = site.flower.json("/api/schedule/entry", name="nightly")["next_runs"]
    assert [run[10:] for run in runs] == ["T03:00:00+00:00"] * 10


def test_only_the_edit_form_shows_arguments_that_celery_masks(site):
    masks = {"argsrepr": "(hidden)", "kwargsrepr": "{hidden}"}
    trigger = every("1 year", args=["SECRET"], kwargs={"key": "SECRET"}, options=masks)
    site.schedule.add("masked", "shop.report", trigger)
    for path in ("/schedule", "/schedule/entry", "/api/schedule", "/api/schedule/entry"):
        text = site.flower.get(path, name="masked", search="masked").text
        assert "masked" in text and "SECRET" not in text
    assert "(hidden)" in site.flower.get("/schedule/entry", name="masked").text
    assert "SECRET" in site.flower.get("/schedule/edit", name="masked").text
    site.schedule.remove("masked")


def test_the_picture_follows_edits(site):
    def runs():
        return site.flower.json("/api/schedule/forecast")["runs"]

    before = runs()
    site.schedule.add("busy", "shop.report", every("1 second"))
    assert runs() == before + 86_400
    assert f"{before + 86_400:,} runs" in site.flower.get("/schedule/forecast").text
    site.schedule.pause("busy")
    assert runs() == before


def test_the_pages_of_a_search_hold_each_entry_once(site):
    names = [f"user&{n:03}" for n in range(120)]
    site.schedule.add_many((name, "shop.report", every("1 day")) for name in names)
    pages, following = [], ["/schedule?search=USER%26"]
    while following:
        page = site.flower.request("GET", following[0]).text
        pages.append([html.unescape(name) for name in re.findall(r">(user&amp;\d+)<", page)])
        following = [link for link in links(page, "/schedule?") if "after=" in link]
    assert pages == [names[:50], names[50:100], names[100:]]
    back = site.flower.get("/schedule", search="user", before=names[100]).text
    assert [html.unescape(name) for name in re.findall(r">(user&amp;\d+)<", back)] == names[50:100]


def test_a_name_is_found_as_it_is_shown(site):
    site.schedule.add("cafe\u0301  menu", "shop.report", every("1 day"))
    assert "1 match<" in site.flower.get("/schedule", search="Caf\u00e9 menu").text


def test_a_form_without_a_valid_token_changes_nothing(site):
    for token in ("", "x" * 26, "0000000001" + "a" * 16):
        answer = site.flower.change("pause", "nightly", token=token, note="kept in the form")
        assert (answer.status, "kept in the form" in answer.text) == (400, True)
    assert site.flower.json("/api/schedule/entry", name="nightly")["entry"]["pause"] is None


def test_a_form_that_arrives_several_times_at_once_acts_once(site):
    flower, queued, xsrf = site.flower, site.queued(), site.flower.token()
    options = {
        "form": {"_xsrf": xsrf, "token": form_token()},
        "headers": {"Cookie": f"_xsrf={xsrf}"},
    }
    sent = [flower.send("POST", "/schedule/entry/run?name=nightly", **options) for _ in range(5)]
    [location] = {answer_on(each).headers["Location"] for each in sent}
    assert "One run has been sent" in flower.request("GET", location).text
    assert site.queued() == queued + 1


def test_old_receipts_are_deleted(site):
    repository, old = open_repository(site.schedule._context.app), "0000000001" + "a" * 32
    repository.transact(lambda tx: tx.put(RECEIPTS, old, '["Paused."]'))
    site.flower.change("resume", "nightly")
    assert repository.get(RECEIPTS, old) is None


def test_an_edit_or_a_removal_from_an_old_page_is_refused(site):
    site.schedule.add("shared", "shop.report", every("1 day"))
    old = site.schedule.get("shared").version
    site.schedule.update("shared", args=[1])
    answer = site.flower.post("/schedule/edit?name=shared", {"version": old, "args": "[2]"})
    assert (answer.status, "has been changed meanwhile" in answer.text) == (409, True)
    assert site.flower.change("remove", "shared", version=old).status == 409
    assert site.schedule.get("shared").args == (1,)


@pytest.mark.parametrize("name", ["../..", " a/b?c=d#e ", "50%25+1", "日報", "tab\tand\r\nline"])
def test_any_name_leads_to_its_own_entry(site, name):
    site.schedule.add(name, "shop.report", every("1 day"))
    [link] = links(site.flower.get("/schedule", search=name).text, "/schedule/entry?")
    assert site.flower.request("GET", link).status == 200
    answer = site.flower.change("pause", name, note="<why> & how")
    assert answer.headers["Location"].startswith(f"{link}&done=")
    assert site.schedule.get(name).pause.note == "<why> & how"


def test_passwords_and_unprintable_text_are_not_shown(site):
    secret = "amqp://user:hunter2@host"
    site.schedule.add("secret", "shop.report", every("1 day", args=[secret], kwargs={"a": secret}))
    site.schedule.pause("secret", f"{secret} \u202e \ud800")
    for path in ("/schedule", "/schedule/entry", "/api/schedule", "/api/schedule/entry"):
        page = site.flower.get(path, name="secret", search="secret").text
        assert r"***@host \u202e \ud800" in page
        assert "hunter2" not in page
        assert site.password not in page


def test_bad_requests_say_what_is_wrong(site):
    flower = site.flower
    for answer, status, words in [
        (flower.get("/schedule/entry", name="nihgtly"), 404, "Did you mean 'nightly'?"),
        (flower.get("/api/schedule/entry", name="100%s"), 404, "No entry is named '100%s'"),
        (flower.change("run", "nihgtly"), 404, "Did you mean 'nightly'?"),
        (flower.get("/schedule/entry"), 400, "cannot be a name"),
        (flower.get("/api/schedule", limit="0"), 400, "limit is '0': use 1 to 1000"),
        (flower.get("/schedule", limit="²"), 400, "limit is '²': use 1 to 1000"),
        (flower.get("/schedule", health="sick"), 400, "use one of ok, failing"),
        (flower.get("/schedule/next", at="noon"), 400, "at is 'noon'"),
        (flower.get("/schedule/edit", name="nightly"), 400, "declared in code"),
        (flower.change("remove", "nightly"), 400, "code"),
        (flower.post("/schedule/add", {"task": "celery.map"}), 400, "one of the tasks on offer"),
        (flower.post("/schedule/add", {"trigger": "biweekly", "preview": 1}), 200, "2 weeks"),
        (flower.post("/schedule/hold", {"until": "2001-01-01"}), 400, "has passed"),
        (flower.change("rerun", "nightly", planned="2001-01-01"), 409, "not on record as failed"),
        (flower.change("pause", "nightly", note="x" * 5000), 400, "cannot be a note"),
    ]:
        assert answer.status == status
        assert words in html.unescape(answer.text)


def test_a_run_that_would_overlap_is_refused_with_the_reason(site):
    site.schedule.add("single", "shop.report", every("1 day", overlap="skip"))
    queued = site.queued()
    first, second = (site.flower.change("run", "single") for _ in range(2))
    assert (first.status, second.status, site.queued()) == (303, 409, queued + 1)
    assert "still queued or running" in second.text


def test_run_now_with_the_broker_down_says_so(site):
    site.broker.kill()
    try:
        answer = site.flower.change("run", "nightly")
    finally:
        site.broker.start()
    assert answer.status == 503
    assert "Cannot use the broker" in answer.text


def test_a_store_that_hangs_gives_a_message_and_holds_up_no_other_page(site):
    flower, paths = site.flower, ["/schedule", "/schedule/forecast", "/api/schedule"]
    site.proxy.black_hole()
    try:
        waiting = [flower.send("GET", path) for path in paths]
        assert flower.get("/tasks").status == 200
        assert select([each.sock for each in waiting], [], [], 0)[0] == []
        answers = [*map(answer_on, waiting)]
        site.proxy.refuse()
        answers.append(flower.change("pause", "nightly"))
    finally:
        site.proxy.restore()
    for answer in answers:
        assert answer.status == 503
        assert "Cannot use the store" in answer.text
        assert site.password not in answer.text
    assert [flower.get(path).status for path in paths] == [200] * 3


def test_flower_starts_without_a_store_and_the_page_says_what_to_set(project, redis_url):
    project.write("", broker=redis_url, backend="rpc://")
    flower = Flower(project, "schedule", "flower")
    assert links(flower.get("/workers").text, "/schedule") == ["/schedule"]
    assert "anchorbeat_store_url" in flower.get("/schedule").text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import sys; sys.modules['flower'] = None", "`flower` extra"),
        ("import flower; flower.VERSION = (1, 2, 0)", "needs Flower 2.0 or later"),
    ],
)
def test_a_missing_or_old_flower_is_one_line(project, source, words):
    done = project.write(source).run("schedule", "flower", "--address=127.0.0.1", "--port=0")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert words in done.stderr
