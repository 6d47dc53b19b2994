"""The admin in Chromium, with a real worker."""

import re

from playwright.sync_api import expect, sync_playwright

from tests.project import wait_for
from tests.servers import free_port
from tests.servers.process import find_program

NAME = "<b>x</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def test_the_admin(site, redis_url):
    site.configure(WITH_ADMIN=True, CELERY_BROKER_URL=redis_url, database={"ATOMIC_REQUESTS": True})
    site.scenarios("migrate", "people_and_entries")
    site.worker()
    address = f"127.0.0.1:{free_port()}"
    site.start("django", "runserver", "--noreload", address).wait_for_log("Quit the server")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_program("chromium"), args=["--disable-gpu", *QUIET]
        )
        page, errors = browser.new_page(base_url=f"http://{address}/admin/anchorbeat/entry/"), []
        page.on("pageerror", lambda error: errors.append(error))
        log_in(page, "no-nothing")
        for step in (add, edit_on_a_stale_page, see_a_failure, page_and_filter, lack_permissions):
            step(page)
        delete(page)
        assert errors == []


def log_in(page, user):
    page.context.clear_cookies()
    page.goto("")
    page.get_by_label("Username").fill(user)
    page.get_by_label("Password").fill("secret")
    press(page, "Log in")


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=re.compile(f"^{name}$", re.I)).click()


def follow(page, name):
    with page.expect_navigation():
        page.locator("#content").get_by_role("link", name=name, exact=True).click()


def names(page):
    return page.locator("#result_list tbody th").all_inner_texts()


def act(page, action, *rows):
    for row in rows:
        page.locator(f'.action-select[value="{row}"]').check()
    page.locator("select[name=action]").first.select_option(action)
    with page.expect_navigation():
        page.locator("button[name=index]").first.click()


def add(page):
    page.goto("add/")
    page.get_by_label("Name").fill(NAME)
    assert page.locator("#id_task option").all_inner_texts()[1:] == ["fail", "work"]
    page.get_by_label("Task").select_option("work")
    page.get_by_label("When").fill(NAME)
    expect(page.locator("#preview")).to_contain_text(NAME, timeout=60_000)
    page.get_by_label("When").fill("monday at 9am")
    page.get_by_label("Time zone").fill("Asia/Tokyo")
    runs = page.locator("#preview div", has_text=re.compile("^Mon .* 09:00 JST"))
    expect(runs).to_have_count(5, timeout=60_000)
    press(page, "Save")
    assert names(page)[0] == NAME
    assert page.locator("b", has_text=re.compile("^x$")).count() == 0


def edit_on_a_stale_page(page):
    follow(page, NAME)
    stale = page.locator("#id_version").input_value()
    page.get_by_label("When").fill("tuesday at 9am")
    press(page, "Save and continue editing")
    page.evaluate("version => { id_version.value = version }", stale)
    page.get_by_label("When").fill("friday at 9am")
    press(page, "Save")
    expect(page.locator(".errorlist")).to_contain_text("has been changed")
    page.goto("")
    expect(page.locator(".field-when").first).to_contain_text("Tuesday")


def see_a_failure(page):
    follow(page, "failing/ü?")
    press(page, "Run now")
    error = page.locator("#runs .health-failing")
    wait_for(lambda: page.reload() and error.count())
    expect(error).to_have_text("ValueError: <b>no</b>")
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        text = brightness(error, "color")
        background = brightness(page.locator("body"), "backgroundColor")
        assert (background > 128) == (scheme == "light")
        assert abs(text - background) > 100


def brightness(element, style):
    colour = element.evaluate(f"element => getComputedStyle(element).{style}")
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


def page_and_filter(page):
    page.goto("")
    first = names(page)
    follow(page, "Next page")
    assert len({*first, *names(page)}) == 63
    follow(page, "Failing")
    assert names(page) == ["failing/ü?"]
    page.goto("")
    act(page, "pause", NAME, "in code")
    follow(page, "Paused")
    assert names(page) == [NAME, "in code"]
    page.locator("#searchbar").fill("CODE")
    press(page, "Search")
    assert names(page) == ["in code"]
    follow(page, "in code")
    assert page.locator("[name=_save], .deletelink").count() == 0
    expect(page.locator(".field-details")).to_contain_text("<i>y</i>")
    press(page, "Resume")
    expect(page.locator("#status")).to_contain_text("Active")


def lack_permissions(page):
    controls = {
        "add": "#nav-sidebar .model-entry .addlink",
        "change": "[name=_save]",
        "delete": ".deletelink",
        "pause": "button[value=pause]",
        "run": "button[value=run_now]",
    }
    log_in(page, "no-view")
    assert page.goto("").status == 403
    for lacking in (*controls, "nothing"):
        log_in(page, f"no-{lacking}")
        page.goto("tenant_3A00/change/")
        missing = [verb for verb, control in controls.items() if not page.locator(control).count()]
        assert (missing or ["nothing"]) == [lacking]


def delete(page):
    page.goto("")
    act(page, "delete_selected", NAME, "tenant:00")
    expect(page.locator("#content")).to_contain_text(NAME)
    press(page, "Yes, I.m sure")
    assert names(page)[:3] == ["failing/ü?", "in code", "tenant:01"]
