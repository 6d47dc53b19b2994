"""The page in Chromium, over a real beat and worker."""

import itertools
import re
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from anchorbeat import cron, every
from anchorbeat.app.stores import open_repository
from anchorbeat.store.tables import CHECKPOINTS, HEARTBEATS
from anchorbeat.triggers.instants import HOUR
from tests.flower.browser import FAILING, USERS, Shop, Visitor
from tests.flower.rig import LOGIN
from tests.project import Project, wait_for
from tests.servers import Redis
from tests.servers.process import find_program

pytestmark = pytest.mark.xdist_group("flower")
expect.set_options(timeout=30_000)

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
SCREENS = {"desktop": (1280, 800), "phone": (360, 740), "keyboard": (1000, 800)}
SERIAL_NUMBERS = itertools.count(100)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Redis() as redis, closing(Project(tmp_path_factory.mktemp("shop"))) as project:
        yield Shop(project, redis.url)


@pytest.fixture(scope="module")
def visitors(shop):
    login = dict(zip(("username", "password"), LOGIN.split(":"), strict=True))
    chromium, found = find_program("chromium"), {}
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", *QUIET]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        for means, (width, height) in SCREENS.items():
            page = browser.new_page(
                http_credentials=login,
                viewport={"width": width, "height": height},
                has_touch=means == "phone",
                reduced_motion="no-preference" if means == "phone" else "reduce",
            )
            page.clock.install()
            found[means] = Visitor(page, shop.flower, means)
        yield found


@pytest.fixture(params=SCREENS)
def visitor(request, visitors):
    """Fails the test if a script does, or if the page asks another site for anything."""
    page, errors, origins = visitors[request.param].page, [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield visitors[request.param]
    assert (errors, len(origins)) == ([], 1)
    assert page.evaluate("document.body.scrollWidth") == SCREENS[request.param][0]
    page.goto("about:blank")


@pytest.fixture
def name(shop):
    """A new name for the test's own entry, since the last test's run may not have ended yet."""
    name = f"mine-{next(SERIAL_NUMBERS)}"
    yield name
    shop.schedule.remove(name)


def test_the_first_screen_says_what_is_wrong_and_leads_there(visitor):
    page = visitor.page
    visitor.open()
    assert set(FAILING).isdisjoint(visitor.names())
    expect(page.locator("h1")).to_have_text("3 entries are failing, 1 entry is overdue")
    expect(page.locator("#counts")).to_have_text("3 failing 1 overdue 1 paused 0 held")
    expect(page.locator("#attention").get_by_text("card has expired").first).to_be_in_viewport()
    for count, names in [("3 failing", FAILING), ("1 overdue", ["z overdue"])]:
        visitor.use(count)
        assert visitor.names() == names
    visitor.use("1 paused")
    assert visitor.names() == ["z paused"]


def test_search_and_paging_leave_the_results_in_view(visitor, shop):
    page = visitor.page
    visitor.open(limit=40)
    visitor.search("USER:")
    for link, first in [("Next", 0), ("Next", 40), ("Previous", 80), (None, 40)]:
        assert visitor.names() == USERS[first : first + 40]
        expect(page.locator("#matches")).to_contain_text("120 matches")
        expect(page.locator("#entries tbody tr").first).to_be_in_viewport(ratio=1)
        if link and visitor.means == "keyboard":
            page.locator("#entries a").last.focus()  # Spares 40 presses of Tab.
        if link:
            visitor.use(link)
    visitor.search("shop.charge")
    assert visitor.names() == ["z chain", "z retried"]


def test_a_failed_run_is_shown_and_run_again(visitor, shop, name, tmp_path):
    page, needed = visitor.page, tmp_path / "rates"
    shop.schedule.add(name, "shop.fetch", every("1 year", args=[str(needed)]))
    needed.touch()
    shop.run(name)
    needed.unlink()
    shop.run(name)
    visitor.open(search=name)
    strip = page.locator("#entries").get_by_role("img", name="Oldest first: succeeded, failed")
    expect(strip).to_have_text("✓✕")
    visitor.use(page.locator("#entries").get_by_role("link", name=name))
    expect(page.locator("#summary")).to_contain_text(re.compile(r"Last success\s+(now|\d+ s ago)"))
    expect(page.locator("#durations .schedule-chart i")).to_have_count(2)
    expect(page.locator("#history tbody tr").first).to_contain_text("FileNotFoundError")
    needed.touch()
    visitor.use("Rerun", confirm=True)
    visitor.wait_for(page.locator("#history tr", has_text=re.compile(r"succeeded\s+sent again")))
    expect(page.get_by_role("button", name="Rerun")).to_have_count(0)


def test_steps_and_items_are_shown_and_lead_to_their_tasks(visitor, shop):
    page = visitor.page
    visitor.open("/entry", name="z fan-out")
    expect(page.locator("#history li", has_text="ada")).to_contain_text("succeeded")
    expect(page.locator("#history li", has_text="bob")).to_contain_text("<b>The card has expired")
    visitor.open("/entry", name="z chain")
    visitor.use("Run now", confirm=True)
    expect(page.locator("#findings")).to_contain_text("A run was sent by hand")
    expect(page.locator("#findings")).not_to_contain_text("does not count")
    wait_for(lambda: shop.schedule.history("z chain")[0].state == "failed")
    [step] = [part for part in shop.schedule.history("z chain")[0].parts if part.error]
    link = visitor.wait_for(page.locator(f"#history li a[href$='{step.task_id}']"))
    visitor.use(link)
    expect(page.locator("#task-page")).to_contain_text("shop.charge")


def test_next_runs_are_in_order_and_a_bar_leads_to_its_entries(visitor, shop, name):
    page = visitor.page
    shop.schedule.add(name, "shop.ping", cron(f"20 {(shop.schedule.now().hour + 3) % 24} * * *"))
    visitor.open()
    visitor.use("Next runs")
    times = page.locator("#runs time").evaluate_all("all => all.map(it => it.dateTime)")
    assert (len(times), times) == (50, sorted(times))
    bar = page.get_by_role("link", name=re.compile(r":15 to .*: 901 runs"))
    if visitor.means == "keyboard":
        visitor.reach(page.locator(".schedule-chart [tabindex='0']"))
        way = "ArrowRight" if page.locator("div:has(> :focus) ~ div").locator(bar).count() else ""
        for _ in range(96):
            if not bar.and_(page.locator(":focus")).count():
                page.keyboard.press(way or "ArrowLeft")
            else:
                break
    visitor.use(bar)
    assert visitor.names("#runs") == ["z overdue", name]


def test_add_edit_and_remove(visitor, shop, name):
    page = visitor.page
    visitor.open()
    visitor.use("Add entry")
    tasks = page.get_by_label("Task").locator("option").all_text_contents()
    assert tasks == ["", "shop.bill", "shop.charge", "shop.fetch", "shop.ping"]
    visitor.type("Name", name)
    page.get_by_label("Task").press_sequentially("shop.p")
    visitor.type("When", "weekday at 9am")
    visitor.type("Time zone", "Asia/Tokyo")
    expect(page.locator("#preview li")).to_contain_text(["09:00 JST"] * 5)
    words = page.locator("#preview strong").inner_text()
    visitor.type("Arguments", "[1,")
    visitor.use("Save")
    expect(page.get_by_label("Arguments", exact=True)).to_be_focused()
    expect(page.locator("#help-args")).to_contain_text("not JSON")
    assert shop.schedule.get(name) is None
    visitor.type("Arguments", "[1]")
    visitor.use("Save")
    entry = shop.schedule.get(name)
    assert (entry.task, entry.args, entry.trigger) == ("shop.ping", (1,), words)

    visitor.use("Edit")
    visitor.type("When", "day at noon")
    visitor.use("Save")
    assert shop.schedule.get(name).next_run.strftime("%H:%M %Z") == "12:00 JST"
    visitor.use("Remove", confirm=True)
    assert shop.schedule.get(name) is None


def test_pause_resume_cancel_hold_and_release(visitor, shop, name):
    page, schedule = visitor.page, shop.schedule
    schedule.add(name, "shop.ping", every("1 year", options={"queue": "unserved"}))
    schedule.run_now(name)
    visitor.open("/entry", name=name)
    visitor.type("Why it is paused", "stocktaking")
    visitor.use("Pause")
    expect(page.locator("h1")).to_have_text(f"{name} paused")
    assert schedule.get(name).pause.note == "stocktaking"
    visitor.use("Resume")
    visitor.use("Cancel runs", confirm=True)
    expect(page.locator("h1")).to_have_text(f"{name} active")
    expect(page.locator("#history")).to_contain_text("revoked")

    visitor.open("/hold")
    visitor.use("Hold", confirm=False)  # With no prefix it asks first.
    visitor.type("Names that start with", "user:11")
    visitor.use("Hold")
    visitor.use("10 held")
    assert visitor.names() == USERS[110:]
    visitor.use("Release")
    assert schedule.status().holds == ()


def test_a_page_that_cannot_reach_flower_says_so(visitor):
    page = visitor.page
    visitor.open(search="user")
    stale, unanswered = page.get_by_text("This page is out of date"), []
    for fault in (lambda route: route.abort(), lambda route: unanswered.append(route)):
        expect(stale).to_be_hidden()
        page.route("**/schedule?*", fault)
        expect(visitor.wait_for(stale)).to_be_in_viewport()
        assert page.title().startswith("Out of date")
        for route in unanswered:
            route.abort()
        page.unroute_all()
        visitor.wait_for(page.locator("#schedule:not(.schedule-stale)"))


def test_users_text_stays_text_and_does_not_widen_the_page(visitor, shop):
    page, text = visitor.page, '"><script>document.title = 1</script><b>' + "0" * 300
    shop.schedule.add(text, text, every("1 day", args=[text], kwargs={text: text}))
    shop.schedule.pause(text, text)
    shop.schedule.hold(text, note=text)
    for path, query in [
        ("", {"search": text}),
        ("/entry", {"name": text}),
        ("/edit", {"entry": text}),
        ("/entry", {"name": text[:60]}),
    ]:
        visitor.open(path, **query)
        expect(page.locator("#schedule")).to_contain_text(text[:40])
        expect(page.locator("#schedule script, #schedule b")).to_have_count(0)
        widest = "Math.max(...all.map(it => it.scrollWidth - it.clientWidth))"
        assert page.locator("body, .detail-card").evaluate_all(f"all => {widest}") == 0
    shop.schedule.release(text)
    shop.schedule.remove(text)


def test_a_page_in_use_still_shows_that_beat_has_stopped_or_is_behind(visitors, shop):
    typing, declining = [visitors["phone"], visitors["keyboard"]], visitors["desktop"]
    for visitor in typing:
        visitor.open()
        visitor.type("Search names and tasks", "half a wo")
    declining.open("/entry", name="z paused")
    declining.use("Run now", confirm=False)
    expect(declining.page.get_by_role("alert")).to_have_count(0)
    repository = open_repository(shop.app)
    heartbeat = repository.get(HEARTBEATS, "default")
    shop.beat.terminate()
    shop.beat.wait()
    for visitor in visitors.values():
        visitor.wait_for(visitor.page.get_by_text("No scheduler is running"))
    assert [each for each in shop.schedule.history("z paused") if each.state] == []

    def fall_behind(tx):
        checkpoint = tx.get(CHECKPOINTS, "default")
        tx.put(CHECKPOINTS, "default", checkpoint._replace(reached=checkpoint.reached - HOUR))
        tx.put(HEARTBEATS, "default", heartbeat._replace(until=heartbeat.until + HOUR))

    repository.transact(fall_behind)
    for visitor in typing:
        visitor.wait_for(visitor.page.get_by_text("The scheduler is behind"))
        expect(visitor.page.locator(".schedule-scheduler .warn dt")).to_have_text(
            ["Lag", "Backlog"]
        )
        expect(visitor.page.get_by_role("searchbox")).to_be_focused()
        expect(visitor.page.get_by_role("searchbox")).to_have_value("half a wo")
    shop.beat = shop.project.beat()
