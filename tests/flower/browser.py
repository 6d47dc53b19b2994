"""A shop with entries in every kind of trouble, and a person who looks at it in Chromium."""

import time
from urllib.parse import urlencode

from celery import chain, signature

from anchorbeat import Schedule, every
from tests.flower.rig import LOGIN, Flower
from tests.project import wait_for

SOURCE = """
@app.task(name="shop.ping")
def ping(*args, **kwargs):
    note("ran", id=ping.request.id)

@app.task(name="shop.charge", autoretry_for=[OSError], max_retries=1, default_retry_delay=0)
def charge(card="expired"):
    if card == "expired":
        raise OSError("<b>The card has expired</b>")

@app.task(name="shop.fetch")
def fetch(path):
    open(path).close()

@app.task(name="admin.wipe")
def wipe():
    pass

@every("1 year", name="z fan-out", for_each=lambda run: [("ada", ["good"]), ("bob", ["expired"])])
@app.task(name="shop.bill")
def bill(card):
    charge.run(card)
"""
FAILING = ["z chain", "z fan-out", "z retried"]
USERS = [f"user:{n:03}" for n in range(120)]


class Shop:
    """The entries in trouble sort last, and failed before this Flower started."""

    def __init__(self, project, redis_url):
        settings = {"task_ignore_result": True, "anchorbeat_allowed_tasks": ["shop.*"]}
        self.project = project.write(SOURCE, broker=redis_url, backend=redis_url, **settings)
        (project.folder / "flowerconfig.py").write_text("import anchorbeat.flower\n")
        project.worker("--task-events", pool="prefork", concurrency=2)
        self.beat = project.beat()
        self.app = project.app()
        self.schedule = schedule = Schedule(self.app)
        steps = [signature(task, immutable=True) for task in ("shop.ping", "shop.charge")]
        schedule.add("z chain", chain(*steps), every("1 year"))
        schedule.add("z retried", "shop.charge", every("1 year"))
        schedule.add("z paused", "shop.ping", every("1 year"), paused=True)
        unserved = {"deadline": "1 second", "overlap": "skip", "options": {"queue": "unserved"}}
        schedule.add("z overdue", "shop.ping", every("1 second", **unserved))
        schedule.add_many((name, "shop.ping", every("1 day")) for name in USERS)
        for name in ("z chain", "z retried"):
            schedule.run_now(name)
        assert project.run("schedule", "run", "z fan-out").returncode == 0
        wait_for(lambda: all(schedule.history(name)[0].state == "failed" for name in FAILING))
        wait_for(lambda: schedule.counts().overdue)
        self.flower = Flower(project, "flower", login=LOGIN, prefix="/ops")
        with self.app.events.default_dispatcher() as events:
            wait_for(lambda: events.send("task-sent", uuid="x") or self.flower.json("/api/tasks"))

    def run(self, name):
        """Send a run, and wait for its end."""
        self.schedule.run_now(name)
        wait_for(lambda: self.schedule.history(name)[0].finished_at)


class Visitor:
    """Works the page with a mouse, by touch on a phone, or with the keyboard alone."""

    def __init__(self, page, flower, means):
        self.page, self.flower, self.means = page, flower, means

    def open(self, path="", **query):
        self.page.goto(f"{self.flower.url}/schedule{path}?{urlencode(query)}")

    def reach(self, target):
        if self.means != "keyboard":
            return target.tap() if self.means == "phone" else target.click()
        element = target.element_handle()
        way = """it => it === document.activeElement ? "" :
            it.compareDocumentPosition(document.activeElement) & 4 ? "Shift+Tab" : "Tab" """
        for _ in range(100):
            if not (key := element.evaluate(way)):
                return None
            self.page.keyboard.press(key)
        raise AssertionError(f"Tab does not lead to {target}")

    def use(self, target, *, confirm=None):
        """Follow a link or press a button, given as a locator or by its name."""
        if isinstance(target, str):
            link, button = (
                self.page.get_by_role(role, name=target, exact=True) for role in ("link", "button")
            )
            target = self.page.locator("#schedule").locator(link.or_(button)).first
        if confirm is not None:
            self.page.once("dialog", lambda it: it.accept() if confirm else it.dismiss())
        if confirm is False:
            return self._press(target)
        with self.page.expect_navigation():
            return self._press(target)

    def type(self, label, text):
        self.reach(self.page.get_by_label(label, exact=True))
        self.page.keyboard.press("Control+A")
        self.page.keyboard.insert_text(text)

    def search(self, text):
        self.type("Search names and tasks", text)
        self.use("Search")

    def names(self, table="#entries"):
        return self.page.locator(f"{table} td:first-child a").all_text_contents()

    def wait_for(self, locator):
        """Let the page's own timer run, until it shows something."""
        clock = self.page.clock
        wait_for(lambda: locator.first.is_visible() or clock.fast_forward(5000) or time.sleep(0.1))
        return locator

    def _press(self, target):
        self.reach(target)
        if self.means == "keyboard":
            self.page.keyboard.press("Enter")
