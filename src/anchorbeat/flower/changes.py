"""The forms, and every request that changes something."""

from collections.abc import Callable

from tornado.web import RequestHandler, authenticated

from anchorbeat.console.forms import FIELDS, EntryForm
from anchorbeat.control import Schedule
from anchorbeat.flower.handler import Failure
from anchorbeat.flower.pages import Page


class _Change(Page):
    def prepare(self) -> None:
        if refusal := self.refusal():
            raise refusal

    def check_xsrf_cookie(self) -> None:
        # Tornado calls this before all else, but a stranger should hear first about the login.
        if self.current_user:
            self.prepare()
        super().check_xsrf_cookie()
        # Flower asks for the token only under OAuth, and checks nothing when it has no login.
        RequestHandler.check_xsrf_cookie(self)

    def go_on(self, done: str, result: object, name: str | None = None) -> None:
        """Lead to the entry's page or the overview. `Schedule` answers False if nothing changed."""
        route = "schedule-entry" if name else "schedule"
        done = "unchanged" if result is False else done
        self.redirect(self.link(route, name=name, done=done), status=303)


class Act(_Change):
    @authenticated
    async def post(self, change: str) -> None:
        name, note, planned = self.text("name"), self.text("note").strip(), self.text("planned")
        version = self.text("version") or None
        changes: dict[str, Callable[[Schedule], object]] = {
            "pause": lambda schedule: schedule.pause(name, note),
            "resume": lambda schedule: schedule.resume(name),
            "run": lambda schedule: schedule.run_now(name),
            "rerun": lambda schedule: schedule.rerun(name, planned),
            "cancel": lambda schedule: schedule.cancel(name),
            "remove": lambda schedule: schedule.remove(name, version=version),
        }
        self.go_on(change, await self.ask(changes[change]), None if change == "remove" else name)


class Hold(_Change):
    @authenticated
    def get(self) -> None:
        self.show("schedule_hold.html", failure=None)

    @authenticated
    async def post(self) -> None:
        prefix, until, note = self.text("prefix"), self.text("until"), self.text("note")
        result = await self.ask(lambda it: it.hold(prefix, until.strip() or None, note.strip()))
        self.go_on("hold", result)

    def show_failure(self, failure: Failure) -> None:
        if failure.status_code == 400:
            self.show("schedule_hold.html", failure=failure)
        else:
            super().show_failure(failure)


class Release(_Change):
    @authenticated
    async def post(self) -> None:
        prefix = self.text("prefix")
        self.go_on("release", await self.ask(lambda it: it.release(prefix)))


class _EntryForm(_Change):
    async def form(self) -> EntryForm:
        """`entry` in the address is the one to edit. Without it, the form adds one."""
        name, sent = self.text("entry") or None, self.request.body_arguments
        data = {key: self.text(key) for key in (*FIELDS, "version") if key in sent}
        is_post = self.request.method == "POST"
        return await self.ask(lambda it: EntryForm.open(it, name, data if is_post else None))


class Edit(_EntryForm):
    @authenticated
    async def get(self) -> None:
        self.show("schedule_edit.html", form=await self.form(), fields=FIELDS)

    @authenticated
    async def post(self) -> None:
        form = await self.form()
        if form.errors:
            self.set_status(400)
            self.show("schedule_edit.html", form=form, fields=FIELDS)
        else:
            self.go_on(await self.ask(lambda _: form.save()), True, form.name)


class Preview(_EntryForm):
    failure_template = "schedule_alert.html"

    @authenticated
    async def post(self) -> None:
        self.show("schedule_preview.html", form=await self.form())
