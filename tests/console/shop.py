"""A Django shop with entries in every kind of trouble, and a person who looks at it in Chromium."""

import sys
import time
from urllib.parse import quote, urlencode

from celery import chain, signature

from anchorbeat import Schedule, every
from tests.flower.rig import LOGIN, Flower
from tests.project import Process, environment, wait_for
from tests.servers import free_port
from tests.servers.process import find_program
from tests.store.places import django_database

SOURCE = """
app.conf.update(result_backend="django-db", anchorbeat_store_url=os.environ["SHOP_STORE"])

@app.task(name="shop.ping")
def ping(*args, **kwargs):
    note("ran")

@app.task(name="shop.charge", autoretry_for=[OSError], max_retries=1, default_retry_delay=0)
def charge(card="expired"):
    if card == "expired":
        raise OSError("<b>The card has expired</b>")

@app.task(name="shop.call", autoretry_for=[OSError], default_retry_delay=3600)
def call():
    raise OSError("The line is busy")

@app.task(name="shop.fetch")
def fetch(path):
    open(path).close()
    note("fetched")

@app.task(name="shop.wait")
def wait(path):
    while not os.path.exists(path):
        time.sleep(0.1)

@app.task(name="admin.wipe")
def wipe():
    pass

@every(
    "1 year",
    name="z fan-out",
    immediately=True,
    for_each=lambda run: [("ada", ["good"]), ("bob", ["expired"])],
)
@app.task(name="shop.bill")
def bill(card):
    charge.run(card)
"""
SETTINGS = """
DEBUG, SECRET_KEY, ALLOWED_HOSTS = True, "test", ["127.0.0.1"]
ROOT_URLCONF, STATIC_URL, TIME_ZONE, USE_TZ = "web.urls", "static/", "UTC", True
DATABASES = {{"default": {database!r}}}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
PARTS = ["admin", "auth", "contenttypes", "messages", "sessions", "staticfiles"]
INSTALLED_APPS = [f"django.contrib.{{part}}" for part in PARTS]
INSTALLED_APPS += ["django_celery_beat", "django_celery_results", "anchorbeat.contrib.django"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {{
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {{"context_processors": PROCESSORS}},
    }}
]
"""
URLS = """
from django.contrib import admin
from django.urls import path

urlpatterns = [path("admin/", admin.site.urls)]
"""
PEOPLE = """
from django.contrib.auth.models import Permission, User
from django.core.management import call_command

call_command("migrate", verbosity=0)
User.objects.create_superuser("ada", password="lovelace")
pauser = User.objects.create_user("pauser", password="lovelace", is_staff=True)
pauser.user_permissions.add(Permission.objects.get(codename="pause_entry"))

from django_celery_beat.models import IntervalSchedule, PeriodicTask

yearly = IntervalSchedule.objects.create(every=365, period="days")
PeriodicTask.objects.create(name="z row", task="shop.ping", interval=yearly)
"""
FAILING = ["z chain", "z fan-out", "z retried"]
USERS = [f"user:{n:03}" for n in range(121)]


def launch_browser(playwright):
    """Chromium's headless shell has no windows or toolbars, and so needs far less CPU."""
    flags = ["--disable-gpu", "--disable-features=RenderDocument,PaintHolding"]
    # With two processes fewer, it needs a fifth less.
    flags += ["--in-process-gpu", "--enable-features=NetworkServiceInProcess2"]
    return playwright.chromium.launch(
        executable_path=find_program("chromium-headless-shell"), args=flags
    )


class Shop:
    """A real beat, worker, Flower and admin. The entries in trouble sort last.

    The state is in Django's database, and beat also runs django-celery-beat's rows. If `proxy` is
    given, the state is in the broker's Redis instead, which the consoles reach through that proxy.
    """

    def __init__(self, project, redis_url, database_url, proxy=None):
        self.project, self.proxy, folder = project, proxy, project.folder
        store_url = redis_url if proxy else database_url
        settings = {"anchorbeat_allowed_tasks": ["shop.*"], "anchorbeat_store_url": store_url}
        with_rows = "anchorbeat.contrib.django.DatabaseScheduler"
        self.scheduler = settings["beat_scheduler"] = "anchorbeat.Scheduler" if proxy else with_rows
        project.write(SOURCE, broker=redis_url, backend=redis_url, result_expires=None, **settings)
        database = django_database(database_url) | {"ATOMIC_REQUESTS": True}
        (folder / "web").mkdir()
        for name, text in {
            "flowerconfig": "import anchorbeat.flower",
            "web/__init__": "",
            "web/celery": "from proj import app",
            "web/settings": SETTINGS.format(database=database),
            "web/urls": URLS,
        }.items():
            (folder / f"{name}.py").write_text(text)
        self.variables = {
            "DJANGO_SETTINGS_MODULE": "web.settings",
            "SHOP_STORE": redis_url if proxy else "django://",
        }
        self._django("shell", "-c", PEOPLE).wait()
        project.worker("--task-events", concurrency=6, **self.variables)
        self.start_beat()
        of_consoles = {"SHOP_STORE": proxy.url} if proxy else {}
        address = f"127.0.0.1:{free_port()}"
        server = self._django("runserver", "--noreload", address, **of_consoles)
        self.flower = Flower(
            project, "flower", login=LOGIN, prefix="/ops", **self.variables | of_consoles
        )
        server.wait_for_log("Quit the server")
        self.urls = {
            "flower": f"{self.flower.url}/schedule",
            "admin": f"http://{address}/admin/anchorbeat/entry/",
        }
        self.app = project.app()
        self.schedule = schedule = Schedule(self.app)
        with self.app.events.default_dispatcher() as events:
            wait_for(lambda: events.send("task-sent", uuid="x") or self.flower.json("/api/tasks"))
        steps = [signature(task, immutable=True) for task in ("shop.ping", "shop.charge")]
        schedule.add("z chain", chain(*steps), every("1 year", immediately=True))
        schedule.add("z retried", "shop.charge", every("1 year", immediately=True))
        schedule.add("z paused", "shop.ping", every("1 year"), paused=True)
        unserved = {"deadline": "1 second", "overlap": "skip", "options": {"queue": "unserved"}}
        schedule.add("z overdue", "shop.ping", every("1 second", **unserved))
        daily = f"day at {(schedule.now().hour + 6) % 24:02}:20"
        about = {name: f"Digest for customer no. {name[5:]}" for name in USERS}
        schedule.add_many((n, "shop.ping", every(daily, description=about[n])) for n in USERS)
        wait_for(lambda: self.flower.json("/api/schedule")["status"]["failing_names"] == FAILING)
        wait_for(lambda: schedule.counts().overdue)

    def start_beat(self):
        self.beat = self.project.beat("-S", self.scheduler, **self.variables)

    def latest(self, name, state):
        """Wait until an entry's latest run is in a state, and return it."""

        def found():
            runs = [each for each in self.schedule.history(name) if each.state]
            return runs and runs[0].state == state and runs[0]

        return wait_for(found)

    def _django(self, *arguments, **variables):
        folder = self.project.folder
        variables = environment(self.variables | variables)
        command = [sys.executable, "-m", "django", *arguments]
        process = Process(command, folder / f"{arguments[0]}.log", cwd=folder, env=variables)
        self.project.processes.append(process)
        return process


class Visitor:
    """Works one console by touch on a phone, or with the keyboard alone on a laptop."""

    def __init__(self, browser, shop, host, means, user="ada", **options):
        self.browser, self.shop, self.host, self.means = browser, shop, host, means
        self.width, self.url = 360 if means == "phone" else 1280, shop.urls[host]
        self.page = browser.new_page(
            viewport={"width": self.width, "height": 740},
            has_touch=means == "phone",
            reduced_motion="reduce",
            **{"http_credentials": {"username": user, "password": "lovelace"}} | options,
        )
        self.page.set_default_timeout(60_000)
        if options.get("java_script_enabled", True):
            self.page.clock.install()
        if host == "admin":
            self.page.goto(self.url)
            self.page.get_by_label("Username").fill(user)
            self.page.get_by_label("Password").fill("lovelace")
            with self.page.expect_navigation():
                self.page.get_by_role("button", name="Log in").click()

    def open(self, entry=None, **query):
        """Go to the overview or to an entry's page, at the addresses that people bookmark."""
        if entry is None:
            self.page.goto(f"{self.url}?{urlencode({'limit': 5} | query)}")
        elif self.host == "flower":
            self.page.goto(f"{self.url}/entry?{urlencode({'name': entry})}")
        else:
            self.page.goto(f"{self.url}{quote(entry, safe='')}/change/")

    def find(self, name, within="#schedule"):
        """Return the link or button with a name."""
        link, button = (self.page.get_by_role(r, name=name, exact=True) for r in ("link", "button"))
        return self.page.locator(within).locator(link.or_(button)).first

    def reach(self, target):
        if self.means == "phone":
            return target.tap()
        element = target.element_handle()
        # Start past the host's own navigation, as its "Skip to main content" link does.
        skip = "it => document.activeElement === document.body && it.focus()"
        self.page.locator(".ab-top a").evaluate(skip)
        way = """it => it === document.activeElement ? "" :
            it.compareDocumentPosition(document.activeElement) & 4 ? "Shift+Tab" : "Tab" """
        for _ in range(200):
            if not (key := element.evaluate(way)):
                return None
            self.page.keyboard.press(key)
        raise AssertionError(f"Tab does not lead to {target}")

    def use(self, target, within="#schedule"):
        """Follow a link or press a button, given as a locator or by its name."""
        target = self.find(target, within) if isinstance(target, str) else target
        with self.page.expect_navigation():
            self.reach(target)
            if self.means == "keyboard":
                self.page.keyboard.press("Enter")

    def confirm(self, label, within="#schedule"):
        """Open an operation's page, and press its button."""
        self.use(label, within)
        self.use(self.page.locator(".ab-form button").first)

    def tick(self, label):
        self.reach(self.page.get_by_label(label))
        if self.means == "keyboard":
            self.page.keyboard.press("Space")

    def type(self, label, text):
        field = self.page.locator("#schedule").get_by_label(label, exact=True)
        is_choice = field.evaluate("it => it.tagName") == "SELECT"
        if self.means == "phone":
            return field.select_option(text) if is_choice else field.fill(text)
        self.reach(field)
        if is_choice:
            return self.page.keyboard.type(text)
        self.page.keyboard.press("Control+A")
        return self.page.keyboard.insert_text(text)

    def names(self, table="#entries"):
        return self.page.locator(f"{table} td:first-child a").all_text_contents()

    def wait_for(self, locator):
        """Let the page's own timer run, until it shows something."""
        clock = self.page.clock
        wait_for(lambda: locator.first.is_visible() or clock.fast_forward(5000) or time.sleep(0.2))
        return locator
