"""The page in Chromium."""

import re
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from anchorbeat import Schedule, every
from tests.flower.rig import LOGIN, Flower
from tests.project import wait_for
from tests.servers.process import find_program

pytestmark = pytest.mark.xdist_group("flower")
expect.set_options(timeout=60_000)

SOURCE = """
@every("1 second", name="heartbeat")
@every("1 year", name="new year")
@app.task(name="shop.ping")
def ping():
    note("ran", id=ping.request.id)
"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    chromium = find_program("chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", *QUIET]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """A page that fails the test if a script does, or if it asks another site for anything."""
    login = dict(zip(("username", "password"), LOGIN.split(":"), strict=True))
    page, errors, origins = browser.new_page(http_credentials=login), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    page.clock.install()
    yield page
    page.close()
    assert (errors, len(origins)) == ([], 1)


def after_refresh(page, locator):
    """Let the page's own timer run, until it shows something."""
    wait_for(lambda: locator.count() or page.clock.fast_forward(5000) or time.sleep(0.2))
    return locator


def test_find_pause_resume_run_and_follow_the_link(project, redis_url, page):
    project.write(SOURCE, broker=redis_url, backend=redis_url)
    (project.folder / "flowerconfig.py").write_text("import anchorbeat.flower\n")
    project.worker("--task-events", pool="prefork")
    beat = project.beat()
    flower = Flower(project, "flower", login=LOGIN, prefix="/ops")
    schedule = Schedule(project.app())
    wait_for(lambda: flower.json("/api/tasks", state="SUCCESS"))

    page.goto(f"{flower.url}/tasks")
    page.get_by_role("link", name="Schedule").click()
    expect(page.locator(".metric-card").first).to_contain_text(f":{beat.pid}:")
    expect(page.locator("#forecast")).to_contain_text(re.compile("86,40[01] runs planned"))
    after_refresh(page, page.locator("#entries").get_by_role("link", name="SUCCESS"))
    page.get_by_role("searchbox").fill("HEART")
    page.keyboard.press("Enter")
    expect(page.locator("#entries tbody tr")).to_have_count(1)
    page.get_by_role("link", name="heartbeat").click()

    page.get_by_label("Why it is paused").fill("maintenance")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("h1")).to_have_text("heartbeat paused")
    after_refresh(page, page.locator("#history").get_by_text("was paused (maintenance)"))
    wait_for(lambda: schedule.history("heartbeat")[0].runs >= 2)

    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1")).to_have_text("heartbeat active")
    resumed = time.time()
    wait_for(lambda: project.notes("ran")[-1]["planned"] > resumed)
    [skip] = [outcome for outcome in schedule.history("heartbeat") if outcome.kind == "paused"]
    first, last = skip.first.timestamp(), skip.last.timestamp()
    assert not [note for note in project.notes("ran") if first <= note["planned"] <= last]

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Run now").click()
    by_hand = page.locator("#history tr", has_text="sent by hand")
    after_refresh(page, by_hand.get_by_role("link", name="SUCCESS")).click()
    expect(page.locator("#task-page")).to_contain_text("# 'heartbeat' at ")
    [run] = [outcome for outcome in schedule.history("heartbeat") if outcome.kind == "manual"]
    assert page.url == f"{flower.url}/task/{run.task_id}"
    assert len(project.notes("ran", id=run.task_id)) == 1

    page.goto(f"{flower.url}/schedule")
    expect(page.get_by_role("alert")).to_have_count(0)
    beat.terminate()
    alert = after_refresh(page, page.get_by_role("alert"))
    expect(alert).to_contain_text("No scheduler is running")
    expect(page.locator("#forecast")).to_contain_text("runs planned")


def test_markup_in_names_notes_and_arguments_stays_text(site, page):
    name = '"><script>document.title = 1</script><b>'
    site.schedule.add(name, name, every("1 day", args=[name], kwargs={name: name}))
    site.schedule.pause(name, name)

    def shows_as_text(selector):
        expect(page.locator(selector).first).to_contain_text(name)
        expect(page.locator("#schedule script, #schedule b")).to_have_count(0)

    page.goto(f"{site.flower.url}/schedule")
    page.get_by_role("searchbox").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#entries tbody tr")).to_have_count(1)
    expect(page.get_by_role("searchbox")).to_have_value(name)
    shows_as_text("#entries td:last-child")
    page.get_by_role("link", name=name).click()
    for selector in ("h1", "#findings", ".detail-code"):
        shows_as_text(selector)
    assert page.title() == f"{name} · Flower"
    site.schedule.remove(name)
    page.get_by_role("button", name="Resume").click()
    shows_as_text("[role=alert]:has-text('No such entry')")


@pytest.mark.parametrize("width", [360, 1000])
def test_long_text_does_not_widen_the_page(site, page, width):
    name = "0" * 500
    site.schedule.add(name, name, every("1 day", args=[name]))
    site.schedule.pause(name, name)
    site.schedule.run_now(name)
    page.set_viewport_size({"width": width, "height": 800})
    for path in ("/schedule", f"/schedule/entry?name={name}"):
        page.goto(site.flower.url + path)
        box = page.locator(".schedule-table").bounding_box()
        assert box["x"] + box["width"] <= page.evaluate("document.body.scrollWidth") == width
