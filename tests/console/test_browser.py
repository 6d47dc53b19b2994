"""The console in Chromium, over a real beat and worker. Each test runs in both hosts."""

import itertools
import re
from contextlib import ExitStack, closing
from datetime import timedelta

import flower
import pytest
from playwright.sync_api import expect, sync_playwright

from anchorbeat import at, every
from tests.console.shop import FAILING, USERS, Shop, Visitor, launch_browser
from tests.project import Project, wait_for
from tests.servers import Proxy, Redis

expect.set_options(timeout=60_000)

# Each console is tried on both kinds of store, and at both widths.
CONSOLES = {
    "redis": [("flower", "keyboard"), ("admin", "phone")],
    "sql": [("flower", "phone"), ("admin", "keyboard")],
}
STORES = [pytest.param(s, marks=pytest.mark.xdist_group(f"console-{s}")) for s in CONSOLES]
# For a test of code that does not depend on the store. It still runs in each console, and at each
# width. The two stores are served at the same time, so they should have about as many tests.
on_redis, on_sql = (
    pytest.mark.parametrize("visitors", [store], indirect=True, scope="module") for store in STORES
)
UNSERVED = {"options": {"queue": "unserved"}}
SERIAL_NUMBERS = itertools.count(100)


@pytest.fixture(scope="module", params=STORES)
def visitors(request, tmp_path_factory, postgres_server):
    with ExitStack() as stack:
        redis = stack.enter_context(Redis())
        proxy = stack.enter_context(Proxy(redis)) if request.param == "redis" else None
        project = stack.enter_context(closing(Project(tmp_path_factory.mktemp("shop"))))
        shop = Shop(project, redis.url, postgres_server.new_database(), proxy)
        browser = launch_browser(stack.enter_context(sync_playwright()))
        yield {host: Visitor(browser, shop, host, means) for host, means in CONSOLES[request.param]}


@pytest.fixture
def shop(visitors):
    return visitors["flower"].shop


@pytest.fixture(params=["flower", "admin"])
def visitor(request, visitors):
    """Fails the test if a script does, or if the page is too wide or asks another site."""
    visitor, errors, origins = visitors[request.param], [], set()
    page = visitor.page
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: origins.add(request.url.split("/")[2]),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield visitor
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert (errors, len(origins)) == ([], 1)
    assert page.evaluate("document.documentElement.scrollWidth") == visitor.width
    page.goto("about:blank")


@pytest.fixture
def name(shop):
    """A new name for the test's own entry, since the last test's run may not have ended yet."""
    name = f"mine-{next(SERIAL_NUMBERS)}"
    yield name
    shop.schedule.remove_many(name)
    for hold in shop.schedule.holds():
        shop.schedule.release("" if hold.name else hold.prefix, name=hold.name)


def soon(shop):
    """An entry that starts then must be stored before, also on a loaded machine."""
    return (shop.schedule.now() + timedelta(seconds=4)).replace(microsecond=0)


def test_the_first_screen_says_what_is_wrong_and_leads_there(visitor):
    page = visitor.page
    visitor.open()
    assert set(FAILING).isdisjoint(visitor.names())
    expect(page.locator("#schedule h1")).to_have_text("3 entries are failing, 1 entry is overdue")
    expect(page.locator("#counts")).to_have_text("3 failing 1 overdue 1 paused 0 held")
    expect(page.locator("#attention").get_by_text("card has expired").first).to_be_in_viewport()
    visitor.use("3 failing")
    assert visitor.names() == FAILING
    # Health and the last runs need no scrolling sideways, and an error breaks only between words.
    row = page.locator("#entries tbody tr").first
    for column in ("Health", "Last runs"):
        expect(row.locator(f"[data-label='{column}']")).to_be_in_viewport(ratio=1)
    assert row.locator(".ab-error").bounding_box()["width"] > 150


@on_sql
def test_the_overview_shows_what_is_running_retrying_and_queued(visitor, shop, name, tmp_path):
    page, gate = visitor.page, tmp_path / "gate"
    shop.schedule.add(f"{name}a", "shop.wait", every("1 year", args=[str(gate)], immediately=True))
    shop.schedule.add(f"{name}b", "shop.call", every("1 year", immediately=True))
    shop.latest(f"{name}a", "running")
    shop.latest(f"{name}b", "retrying")
    visitor.open()
    expect(page.locator("#activity > div")).to_have_text(
        [
            *(
                re.compile(rf"{word}\s+1 run\s+the oldest for \d")
                for word in ("Running", "Retrying")
            ),
            re.compile(r"Queued\s+1 run\s+the oldest for \d"),
            re.compile(r"Queues without a worker\s+unserved 1 run"),
        ]
    )
    visitor.open(f"{name}b")
    expect(page.locator("#history")).to_contain_text(re.compile("attempt 2 is next.*busy", re.S))
    expect(page.locator("#history")).to_contain_text("Attempt 1 failed at")
    expect(page.locator("#history").get_by_role("link", name="retrying")).to_be_visible()
    shop.schedule.cancel(f"{name}b")
    # This worker's threads cannot be terminated, and the page says so before and after.
    visitor.open(f"{name}a")
    visitor.use("Cancel runs")
    expect(page.locator("#preview")).to_contain_text("1 running task would go on")
    visitor.use("Cancel runs")
    expect(page.locator("#done")).to_contain_text("1 running task will go on")
    gate.touch()
    wait_for(lambda: not shop.schedule.status().running)
    visitor.confirm("Cancel runs")
    expect(page.locator("#done")).to_contain_text("nothing to cancel")


@on_redis
def test_a_list_is_searched_filtered_and_paged_to_its_end(visitor):
    page = visitor.page
    visitor.open(limit=10)
    visitor.type("Search", "DIGEST for")
    visitor.use("Filter")
    for link, first in [("Next", 0), ("Last", 10), ("Previous", 111), (None, 101)]:
        assert visitor.names() == USERS[first : first + 10]
        expect(page.locator("#matches")).to_contain_text("121 matches")
        expect(page.locator("#entries tbody tr").first).to_be_in_viewport()
        if link:
            visitor.use(link)
    visitor.type("Search", "z")
    visitor.type("Task", "shop.charge")
    visitor.use("Filter")
    assert visitor.names() == ["z chain", "z retried"]


@on_sql
def test_a_bulk_operation_reaches_the_selection_or_all_matches(visitor, shop):
    page = visitor.page
    visitor.open(search="user:", limit=5)
    visitor.tick("Select all 121")
    visitor.use("Pause: selected entries")
    expect(page.locator("#preview")).to_contain_text("121 entries")
    visitor.use("Pause")
    expect(page.locator("#done")).to_have_text("Paused 121 entries.")
    assert [e.pause.by for e in shop.schedule.list(prefix="user:")] == ["ada"] * 121
    for user in USERS[2:]:
        shop.schedule.resume(user)
    for user in USERS[:3]:
        visitor.tick(f"Select {user}")
    visitor.confirm("Resume: selected entries")
    expect(page.locator("#done")).to_have_text("Resumed 2 entries. For 1 there was nothing to do.")


@on_sql
def test_a_failed_run_leads_its_page_and_is_run_again(visitor, shop, name, tmp_path):
    page, needed, planned = visitor.page, tmp_path / "rates", soon(shop)
    daily = every("1 day", start=planned, tz="Asia/Tokyo", args=[str(needed)])
    shop.schedule.add(name, "shop.fetch", daily)
    shop.latest(name, "failed")
    visitor.open(name)
    expect(page.locator("#trouble h2")).to_contain_text("FileNotFoundError")
    expect(visitor.find("Rerun", "#trouble")).to_be_in_viewport()
    sections = page.locator("#schedule section").evaluate_all("all => all.map(it => it.id)")
    assert sections == ["trouble", "findings", "gaps", "past", "definition", "coming"]
    assert " UTC" not in page.locator("#schedule").inner_text()
    visitor.use("Run now")
    expect(page.locator("#preview")).to_contain_text("does not stand in for the run that failed")
    visitor.use("Back")
    needed.touch()
    visitor.confirm("Rerun", "#trouble")
    visitor.wait_for(
        page.locator("#history tr", has_text=re.compile(r"sending 2.*succeeded", re.S))
    )
    expect(page.locator("#history tr", has_text="sending 1")).to_contain_text("FileNotFoundError")
    expect(page.locator("#summary")).to_contain_text(
        re.compile(r"finished (now|\d+ s ago)\s+planned")
    )
    expect(page.locator("#history [data-label=Finished]").first).to_contain_text("took")
    expect(page.get_by_role("link", name="Rerun")).to_have_count(0)
    runs = shop.project.notes("fetched", entry=name)
    assert [run["planned"] for run in runs] == [planned.timestamp()]


@on_redis
def test_gaps_are_shown_and_repaired(visitor, shop, name, tmp_path):
    page, needed, first = visitor.page, tmp_path / "rates", soon(shop)
    thrice = every(1, start=first, until=first + timedelta(seconds=2), args=[str(needed)])
    shop.schedule.add(name, "shop.fetch", thrice)
    wait_for(lambda: shop.schedule.gaps(name).runs == 3)
    visitor.open(name)
    expect(page.locator("#gaps")).to_contain_text("3 planned runs have not succeeded")
    expect(page.locator("#time-line .bad")).to_have_count(1)
    needed.touch()
    visitor.use("Repair", "#gaps")
    expect(page.locator("#preview")).to_contain_text("3 runs will be sent")
    visitor.use("Repair")
    expect(page.locator("#done")).to_contain_text("3 runs have been sent")
    wait_for(lambda: len(shop.project.notes("fetched", entry=name)) == 3)
    runs = sorted(run["planned"] for run in shop.project.notes("fetched", entry=name))
    assert runs == [first.timestamp() + n for n in range(3)]


@on_sql
def test_the_failing_key_or_step_is_named_first_and_leads_to_its_task(visitor, shop):
    page = visitor.page
    visitor.open("z retried")
    expect(page.locator("#history")).to_contain_text("sent (attempt 2)")
    visitor.open("z fan-out")
    expect(page.locator("#trouble h2")).to_have_text(re.compile("^Key bob: .*<b>The card has"))
    expect(page.locator("#history li", has_text="ada")).to_contain_text("succeeded")
    assert "0x" not in page.locator("#definition").inner_text()
    visitor.open("z chain")
    expect(page.locator("#trouble h2")).to_have_text(re.compile("^Step shop.charge: .*The card"))
    [step] = [part for part in shop.latest("z chain", "failed").parts if part.error]
    visitor.use(page.locator(f"#history li a[href$='{step.task_id}']"))
    expect(page.locator("#task-page, #result_list")).to_contain_text(step.task_id)
    visitor.open("z chain")


@on_redis
def test_an_error_can_be_read_in_the_hosts_dark_theme_too(visitor):
    def brightness(selector, style):
        """A canvas turns any way of writing a colour into red, green and blue."""
        return visitor.page.locator(selector).first.evaluate(
            f"""it => {{
                const pen = new OffscreenCanvas(1, 1).getContext("2d");
                pen.fillStyle = getComputedStyle(it).{style};
                pen.fillRect(0, 0, 1, 1);
                const [red, green, blue] = pen.getImageData(0, 0, 1, 1).data;
                return 0.3 * red + 0.6 * green + 0.1 * blue;
            }}"""
        )

    is_always_light = visitor.host == "flower" and flower.VERSION < (2, 2)
    for scheme in ["light"] if is_always_light else ["dark", "light"]:
        visitor.page.emulate_media(color_scheme=scheme)
        visitor.open("z chain")
        background = brightness("#past", "backgroundColor")
        assert (background > 128) == (scheme == "light")
        assert abs(brightness("#past .ab-error", "color") - background) > 90


@on_redis
def test_an_error_stays_while_later_runs_are_queued(visitor, shop, name):
    shop.schedule.add(name, "shop.charge", every("1 year", immediately=True))
    shop.latest(name, "failed")
    shop.schedule.update(name, **UNSERVED)
    for _ in range(11):
        shop.schedule.run_now(name)
    visitor.open(search=name)
    expect(visitor.page.locator("#entries")).to_contain_text("The card has expired")
    visitor.use(name, "#entries")
    expect(visitor.page.locator("#trouble")).to_contain_text("The card has expired")


@on_sql
def test_next_runs_cover_any_hour_to_their_end(visitor, shop):
    page, daily = visitor.page, shop.schedule.get(USERS[0]).next_run
    visitor.open()
    visitor.use("Next runs")
    expect(page.locator("#matches")).to_contain_text(re.compile(r"3,(599|600) runs of 1 entry"))
    visitor.type("From", f"{daily:%Y-%m-%d %H:00}")
    visitor.use("Show")
    expect(page.locator("#matches")).to_contain_text("3,721 runs of 122 entries")
    expect(page.locator("#by-task")).to_have_text("shop.ping 3,721")
    bar = page.get_by_role("link", name=re.compile(r":15 to .*: 1,021 runs"))
    if visitor.means == "keyboard":  # The bars are one stop for Tab.
        visitor.reach(bar)
        page.keyboard.press("ArrowRight")
        expect(page.locator(":focus")).to_have_accessible_name(re.compile(r":30 to .*: 900 runs"))
        page.keyboard.press("ArrowLeft")
    visitor.use(bar)
    assert visitor.names("#runs") == ["z overdue", *USERS[:49]]
    visitor.use("Last")
    assert visitor.names("#runs") == USERS[99:]


def test_add_edit_and_remove(visitor, shop, name):
    page, year = visitor.page, shop.schedule.now().year + 1
    visitor.open()
    visitor.use("Add entry")
    assert "admin.wipe" not in page.get_by_label("Task").locator("option").all_text_contents()
    visitor.type("Name", name)
    visitor.type("Task", "shop.ping")
    visitor.type("When", "weekday at 9am EST")
    expect(page.locator("#preview")).to_contain_text("'America/New_York'")
    visitor.type("Time zone", "America/New_York")
    visitor.type("Start", f"{year}-01-10")
    expect(page.locator("#preview li")).to_contain_text([re.compile(f"{year}-01.* 09:00 EST")] * 5)
    for label, text in [
        ("End", f"{year}-12-31"),
        ("Arguments", "[1,"),
        ("Priority", "3"),
        ("Expiry", "soon"),
        ("Start paused", "yes"),
    ]:
        visitor.type(label, text)
    visitor.use("Save")
    expect(page.get_by_label("Arguments", exact=True)).to_be_focused()
    expect(page.locator("#help-expires")).to_have_text(re.compile("^'soon' is not.*'5 minutes'"))
    assert shop.schedule.get(name) is None
    visitor.type("Arguments", "[1]")
    visitor.type("Expiry", "10 minutes")
    visitor.use("Save")
    entry = shop.schedule.get(name)
    assert (entry.state, entry.args, entry.options) == (
        "paused",
        (1,),
        {"priority": 3, "expires": 600},
    )

    visitor.use("Edit")
    expect(page.get_by_label("End")).to_have_value(f"{year}-12-31")
    visitor.type("When", "day at noon")
    visitor.use("Save")
    expect(page.locator("#done")).to_have_text("Changed When.")
    bounds = {"start": f"{year}-01-10", "until": f"{year}-12-31", "tz": "America/New_York"}
    assert shop.schedule.get(name).recurrence.rule == every("day at noon", **bounds).rule
    visitor.confirm("Remove")
    assert shop.schedule.get(name) is None


def test_a_form_stays_when_its_entry_has_gone_or_the_store_is_down(visitor, shop, name):
    page = visitor.page
    shop.schedule.add(name, "shop.ping", every("1 year"))
    visitor.open(name)
    visitor.use("Edit")
    visitor.type("Description", "Typed with care")
    if shop.proxy:
        shop.proxy.refuse()
        try:
            visitor.use("Save")
        finally:
            shop.proxy.restore()
        expect(page.get_by_role("alert")).to_contain_text("Cannot use the store")
    shop.schedule.remove(name)
    visitor.use("Save")
    expect(page.get_by_role("alert")).to_contain_text("No such entry")
    visitor.use("Add it as a new entry")
    assert shop.schedule.get(name).description == "Typed with care"


@on_redis
def test_pause_hold_and_release_say_what_they_do_and_who_did_it(visitor, shop, name):
    page, schedule, year = visitor.page, shop.schedule, shop.schedule.now().year + 1
    schedule.add(name, "shop.ping", every("1 year", args=["saved"]))
    schedule.add(f"{name}0", "shop.ping", every("1 year"))
    visitor.open(name)
    visitor.use("Pause")
    visitor.type("Why", "stocktaking")
    visitor.use("Pause")
    expect(page.locator("#findings")).to_contain_text("by ada: stocktaking")
    visitor.confirm("Resume")
    for day in ("01-10", "01-20"):
        visitor.use("Hold")
        visitor.type("Until", f"{year}-{day} 09:00")
        visitor.use("Hold")
        expect(page.locator("#done")).to_contain_text(f"until {year}-{day} 09:00")
    assert [entry.state for entry in schedule.list(prefix=name)] == ["held", "active"]
    visitor.use("Run now")
    expect(page.locator("#preview")).to_contain_text(
        re.compile("saved.*held, but this run is sent")
    )
    visitor.open()
    visitor.confirm("Release")
    assert schedule.holds() == []
    visitor.open()
    visitor.use("Hold")
    for prefix, words in [("nobody", "matches 0 entries"), ("user:11", "matches 10 entries")]:
        visitor.type("Names that start with", prefix)
        expect(page.locator("#preview")).to_contain_text(words)
    visitor.use("Hold")
    expect(page.locator("#counts")).to_contain_text("10 held")
    if visitor.host == "flower":
        assert f"ada: resume {name!r}, through Flower" in shop.flower.process.log
    else:
        page.goto(f"{visitor.url}{name}/history/")
        expect(page.locator("#change-history tr", has_text="Resumed.")).to_contain_text("ada")
        visitor.open()


@on_redis
def test_removing_an_entry_cancels_its_queued_runs(visitor, shop, name):
    shop.schedule.add(name, "shop.ping", every("1 year", options={"queue": name}))
    shop.schedule.run_now(name)
    visitor.open(name)
    visitor.confirm("Remove")
    expect(visitor.page.locator("#done")).to_contain_text("has been removed")
    # An ordinary task behind it in the queue shows when the worker has got past it.
    last = shop.app.send_task("shop.ping", queue=name)
    shop.app.control.add_consumer(name)
    wait_for(lambda: shop.flower.get(f"/api/task/info/{last.id}").text.count("SUCCESS"))
    assert shop.project.notes("ran", entry=name) == []


@on_redis
def test_a_one_off_keeps_its_page_and_an_edit_fires_nothing(visitor, shop, name, tmp_path):
    page, needed = visitor.page, tmp_path / "rates"
    shop.schedule.add(name, "shop.fetch", at(soon(shop), args=["/missing"]))
    shop.latest(name, "failed")
    needed.touch()
    visitor.open(name)
    visitor.use("Edit")
    visitor.type("Arguments", f'["{needed}"]')
    visitor.use("Save")
    visitor.confirm("Rerun")
    # Beat deletes a one-off a moment after its run has succeeded.
    wait_for(lambda: (entry := shop.schedule.get(name)) is None or entry.health == "ok")
    visitor.open(name)
    expect(page.locator("#history")).to_contain_text("succeeded")
    assert len(shop.project.notes("fetched", entry=name)) == 1


def test_each_form_acts_once_when_pressed_twice_even_without_scripts(visitor, shop, name):
    """The first press reaches the server and its answer is lost, as in a double click."""
    visitor.open()
    schedule, host = shop.schedule, visitor.host
    plain = Visitor(visitor.browser, shop, host, "phone", java_script_enabled=False)

    def send_twice(route):
        if route.request.method == "POST":
            route.fetch(max_redirects=0)
        route.continue_()

    def confirm(label, words):
        plain.confirm(label)
        expect(plain.page.locator("#done.good")).to_contain_text(words)

    schedule.add(name, "shop.ping", every("1 year", **UNSERVED))
    schedule.hold(name)
    schedule.hold(f"{name}:other")
    with closing(plain.page):
        plain.page.route(lambda url: "static" not in url, send_twice)
        plain.open(name)
        confirm("Run now", "One run has been sent")
        confirm("Release", "Released.")
        plain.open(name)
        confirm("Pause", "Paused.")
        expect(plain.page.locator("#findings")).to_contain_text("paused since")
        plain.use("Edit")
        plain.type("Arguments", "[2]")
        plain.use("Save")
        expect(plain.page.locator("#done")).to_have_text("Changed Arguments.")
    assert [each.kind for each in schedule.history(name) if each.state] == ["manual"]
    assert [hold.prefix for hold in schedule.holds()] == [f"{name}:other"]
    assert schedule.get(name).state == "paused"


@on_redis
def test_a_page_blames_the_server_only_when_it_does_not_answer(visitor):
    page = visitor.page
    visitor.open(search="user", limit=5)
    stale, unanswered = page.get_by_text("This page is out of date"), []
    # A tab in the background is updated seldom, which is nobody's fault.
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    page.clock.run_for(40_000)
    expect(stale).to_be_hidden()
    page.evaluate("delete document.hidden")
    for fault in (lambda route: route.abort(), lambda route: unanswered.append(route)):
        page.route(re.compile("search=user"), fault)
        expect(visitor.wait_for(stale)).to_be_in_viewport()
        assert page.title().startswith("Out of date")
        for route in unanswered:
            route.abort()
        page.unroute_all()
        visitor.wait_for(page.locator("#schedule:not(.ab-stale)"))


def test_users_text_stays_text_and_does_not_widen_the_page(visitor, shop):
    page, text = visitor.page, '"><script>document.title = 1</script><b>' + "0" * 300
    shop.schedule.add(text, text, every("1 day", args=[text], description=text))
    shop.schedule.pause(text, text)
    shop.schedule.hold(text, note=text)
    try:
        visitor.open(search=text)
        for link in (page.locator("#entries a"), "Edit", "Back", "Resume", None):
            expect(page.locator("#schedule")).to_contain_text(text[:40])
            expect(page.locator("#schedule script, #schedule b")).to_have_count(0)
            widest = "Math.max(...all.map(it => it.scrollWidth - it.clientWidth))"
            assert page.locator("html, .ab-card").evaluate_all(f"all => {widest}") == 0
            if link:
                visitor.use(link)
    finally:
        shop.schedule.release(text)
        shop.schedule.remove(text)


@on_redis
def test_flower_works_with_the_login_in_its_address(visitors, shop, name):
    visitor = Visitor(visitors["flower"].browser, shop, "flower", "phone", http_credentials=None)
    page, errors = visitor.page, []
    page.on("pageerror", lambda error: errors.append(error))
    visitor.url = visitor.url.replace("//", "//ada:lovelace@")
    shop.schedule.add(name, "shop.ping", every("1 year"))
    with closing(page):
        visitor.open(name)
        visitor.use("Edit")
        visitor.type("When", "day at noon")
        expect(page.locator("#preview li")).to_contain_text(["12:00"] * 5)
        visitor.use("Save")
        shop.schedule.pause(name)
        visitor.wait_for(page.locator("#schedule h1", has_text="paused"))
        assert (errors, "done=" in page.url) == ([], False)


def test_someone_who_may_only_pause_can_find_an_entry_and_pause_it(visitors, shop, name):
    shop.schedule.add(name, "shop.ping", every("1 year"))
    admin = visitors["admin"]
    visitor = Visitor(admin.browser, shop, "admin", admin.means, user="pauser")
    with closing(visitor.page) as page:
        visitor.open(q=name)
        visitor.use(name)
        assert page.locator("#controls a").all_text_contents() == ["Pause", "Hold", "Cancel runs"]
        visitor.confirm("Pause")
    assert shop.schedule.get(name).pause.by == "pauser"


def test_an_entry_that_mirrors_a_row_is_edited_there(visitors, shop):
    if shop.proxy:
        pytest.skip("This beat does not run django-celery-beat's rows")
    for visitor in visitors.values():
        visitor.open("z row")
        expect(visitor.page.locator("#definition")).to_contain_text("A row of django-celery-beat")
        assert {"Edit", "Remove"}.isdisjoint(visitor.page.locator("#controls a").all_inner_texts())
    visitors["admin"].use("Edit its row")
    expect(visitors["admin"].page.locator("#id_name")).to_have_value("z row")


def test_a_page_in_use_still_shows_that_beat_has_stopped(visitors, shop):
    for visitor in visitors.values():
        visitor.open(search="user")
        visitor.type("Search", "half a wo")
        expect(visitor.page.locator("#schedule h1")).not_to_be_in_viewport()
    shop.beat.terminate()
    shop.beat.wait()
    try:
        for visitor in visitors.values():
            page = visitor.page
            banner = visitor.wait_for(page.get_by_text("No scheduler is running"))
            expect(banner).to_be_in_viewport(ratio=1)
            expect(page.get_by_label("Search", exact=True)).to_be_focused()
            expect(page.get_by_label("Search", exact=True)).to_have_value("half a wo")
    finally:
        shop.start_beat()
