"""What the console answers in cases that a browser cannot bring about on cue."""

import html
import re
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from anchorbeat import every
from anchorbeat.console import operations
from anchorbeat.console.pages import respond
from anchorbeat.console.request import Request, new_token
from anchorbeat.control.edit import pausing
from anchorbeat.errors import StoreUnavailable
from tests.control.world import World


class Host(Request):
    def address(self, page, query):
        return f"/{page}?{urlencode(query)}"

    def task_page(self, task_id):
        return None


@pytest.fixture
def world():
    return World()


def visit(world, page, form=None, **query):
    query, fields = ({k: [v] for k, v in each.items()} for each in (query, form or {}))
    permissions = {"view", *(each.permission for each in operations.OPERATIONS.values())}
    request = Host("a test", world.schedule, query, fields, bool(form), "ada", permissions, "")
    return respond(request, page)


def press(world, operation, form=(), **query):
    """Send an operation's form, and return what the next page says of it."""
    answer = visit(world, operation, {"token": new_token(world.schedule), **dict(form)}, **query)
    page = visit(world, "overview", done=re.search("done=(\\w+)", answer.headers["Location"])[1])
    return html.unescape(re.search('id="done".*?>(.*?)<', page.body)[1])


def test_an_outage_in_a_bulk_operation_says_how_far_it_got(world, monkeypatch):
    world.schedule.add_many((name, world.report, 60) for name in "abcd")
    pause = pausing.pause

    def pause_until_c(context, names, **more):
        if "c" in names:
            raise StoreUnavailable("The store is away.")
        return pause(context, names, **more)

    monkeypatch.setattr(operations, "_AT_ONCE", 2)
    monkeypatch.setattr(pausing, "pause", pause_until_c)
    words = press(world, "pause", {"all": "1"})
    assert words == "Paused 2 entries. It is not finished: it stopped after 'b'. The store is away."


@pytest.mark.parametrize("chosen", [{}, {"search": "x"}, {"state": "active"}])
def test_a_long_bulk_operation_goes_on_where_it_stopped(world, monkeypatch, chosen):
    names = ["x1", "x2", "x3"]
    world.schedule.add_many((name, world.report, "1 year") for name in names)
    monkeypatch.setattr(operations, "_LONGEST_REQUEST", -1)
    monkeypatch.setattr(operations, "_AT_ONCE", 1)
    query = {"all": "1", **chosen}
    for next_page in ("/run", "/run", "/overview"):
        assert visit(world, "run", **query).status == 200
        answer = visit(world, "run", {"token": new_token(world.schedule)}, **query)
        address = urlsplit(answer.headers["Location"])
        query = dict(parse_qsl(address.query))
        assert address.path == next_page
    assert [len(world.schedule.history(name)) for name in names] == [1, 1, 1]


def test_bulk_operations_take_a_few_round_trips_for_many_entries(world, monkeypatch):
    world.schedule.add_many((f"e{n}", world.report, "1 year") for n in range(200))
    calls, apply = [], world.store.apply
    monkeypatch.setattr(world.store, "apply", lambda *given: calls.append(1) or apply(*given))
    left = {"pause": 0, "resume": 200, "cancel": 200, "run": 200}
    for operation, active in left.items():
        calls.clear()
        visit(world, operation, {"token": new_token(world.schedule), "all": "1"})
        assert len(calls) < 30, operation
        assert world.schedule.count(state="active") == active
    assert len(world.publisher.messages) == 200
    assert press(world, "remove", {"all": "1"}) == "Removed 200 entries."


def test_a_bulk_operation_counts_each_kind_of_result(world):
    world.schedule.add_many((name, world.report, every("1 year", overlap="skip")) for name in "abc")
    world.schedule.run_now("b")
    words = press(world, "run", {"all": "1"})
    assert words.startswith("Sent a run of 2 entries. It failed for 1. Entry 'b' has overlap")
    world.schedule.cancel("c")
    words = press(world, "cancel", {"all": "1"})
    assert words == "Cancelled the runs of 2 entries. For 1 there was nothing to do."


def test_a_repair_that_must_wait_says_how_far_it_got(world, monkeypatch):
    world.schedule.add("a", world.report, every("1 minute", overlap="skip", catch_up="none"))
    world.start()
    world.until("10:00:30")
    world.stop()
    world.until("10:05:30")
    world.start()
    world.until("10:05:40")
    world.schedule.cancel("a")
    before = world.schedule.repair("a", dry_run=True).sent
    monkeypatch.setattr(operations, "_LONGEST_REQUEST", 0.2)
    assert press(world, "repair", name="a").startswith("So far 1 run has been sent")
    assert world.schedule.repair("a", dry_run=True).sent == before - 1 > 0


def test_a_form_that_is_altered_and_sent_again_is_a_new_change(world):
    world.schedule.add("a", world.report, 60)
    token = new_token(world.schedule)
    for until in ("2030-01-01 09:00", "2030-01-02 09:00"):
        visit(world, "hold", {"token": token, "until": until}, name="a")
    assert world.schedule.get("a").hold.until.day == 2


def test_removing_names_the_entry_that_has_gone(world):
    world.schedule.add_many((name, world.report, 60) for name in "ab")
    assert press(world, "remove", name="a") == "'a' has been removed."
    assert [entry.name for entry in world.schedule.list()] == ["b"]


def test_masked_arguments_stay_masked_outside_the_edit_form(world):
    world.schedule.add("a", world.report.s("hunter2").set(argsrepr="(<card>,)"), 60)
    for page in ("entry", "run"):
        body = visit(world, page, name="a").body
        assert ("hunter2" in body, "&lt;card&gt;" in body) == (False, True)
    assert "hunter2" in visit(world, "edit", name="a").body


def test_a_link_can_fill_in_the_form_for_a_new_entry(world):
    assert 'value="day at 9am"' in visit(world, "add", trigger="day at 9am").body


def test_the_form_makes_an_entry_incremental(world):
    form = {"name": "a", "task": "shop.report", "trigger": "1 hour", "overlap": "allow"}
    assert press(world, "add", form | {"incremental": "yes"}) == "Added."
    assert world.schedule.get("a").keywords == {"incremental": True, "overlap": "wait"}
