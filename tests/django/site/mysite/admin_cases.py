"""What the admin refuses and logs, for requests that no page offers."""

from unittest.mock import patch

from celery.schedules import crontab
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.test import Client, TestCase

from anchorbeat.console.request import new_token
from anchorbeat.contrib.django import schedule
from anchorbeat.errors import StoreUnavailable

LIST = "/admin/anchorbeat/entry/"
NEW = {"name": "b", "task": "work", "trigger": "1 hour"}


class Admin(TestCase):
    def setUp(self):
        schedule.add("a", "work", crontab(0, 9, day_of_month=13, day_of_week=5))
        self.user = User.objects.create_user("ada", is_staff=True)
        self.client.force_login(self.user)
        self.lack()

    def lack(self, *verbs):
        rights = Permission.objects.filter(content_type__app_label="anchorbeat")
        self.user.user_permissions.set(rights.exclude(codename__in=[f"{v}_entry" for v in verbs]))

    def send(self, address, **data):
        """Send a form with a new token, as its page would."""
        return self.client.post(LIST + address, {"token": new_token(schedule), **data})

    def edit(self, **changes):
        return self.send("edit/?name=a", version=schedule.get("a").version, **changes)

    def test_each_operation_needs_its_own_permission_and_is_logged(self):
        for verb, request in (
            ("add", lambda: self.send("add/", **NEW)),
            ("change", lambda: self.edit(args="[1]")),
            ("pause", lambda: self.send("pause/?name=a")),
            ("pause", lambda: self.send("resume/", selected=["a"])),
            ("pause", lambda: self.send("hold/?name=a")),
            ("pause", lambda: self.send("release/?name=a")),
            ("run", lambda: self.send("run/?name=a")),
            ("pause", lambda: self.send("cancel/?name=a")),
            ("delete", lambda: self.send("remove/", selected=["a"])),
            ("delete", lambda: self.send("b/delete/")),
        ):
            before, logged = schedule.list(), LogEntry.objects.count()
            self.lack(verb)
            assert request().status_code == 403, verb
            assert (schedule.list(), LogEntry.objects.count()) == (before, logged), verb
            self.lack()
            request()
            assert schedule.list() != before and LogEntry.objects.count() == logged + 1, verb

    def test_adding_and_editing_do_not_stand_in_for_each_other(self):
        before = schedule.list()
        self.lack("change")
        assert self.client.get(LIST + "edit/?name=a").status_code == 403
        over_a = NEW | {"name": "a", "version": schedule.get("a").version}
        assert self.send("add/?name=a", **over_a).status_code == 400
        self.lack("add")
        assert self.send("edit/", **NEW).status_code == 404
        assert schedule.list() == before

    def test_sending_failed_runs_again_needs_the_permission_to_run(self):
        self.lack("run")
        for operation in ("rerun", "repair"):
            assert self.send(f"{operation}/?name=a").status_code == 403

    def test_looking_needs_a_permission(self):
        self.lack("view", "change", "add", "pause", "run")
        for page in ("", "a/change/", "a/history/", "next/", "forecast/", "add/"):
            assert self.client.get(LIST + page).status_code == 403, page

    def test_someone_who_may_only_add_is_told_that_it_worked(self):
        self.lack("view", "change", "pause", "run")
        self.assertContains(self.client.get(self.send("add/", **NEW).headers["Location"]), "Added.")

    def test_a_form_from_another_site_is_refused(self):
        self.client = Client(enforce_csrf_checks=True)
        self.client.force_login(self.user)
        assert self.send("pause/?name=a").status_code == 403

    def test_an_entry_in_code_is_neither_changed_nor_deleted(self):
        for address in ("edit/?name=in+code", "in code/delete/"):
            self.assertContains(self.send(address, args="[1]"), "in code", status_code=400)
        answer = self.send("remove/", selected=["a", "in%20code"])
        self.assertContains(self.client.get(answer.headers["Location"]), "1 entry. It failed for 1")
        assert schedule.get("in code").args == ("<i>y</i>",)

    def test_only_tasks_on_offer_are_taken(self):
        answer = self.send("add/", **NEW | {"task": "celery.map"})
        self.assertContains(answer, "offer", status_code=400)
        assert not schedule.get("b")

    def test_saving_keeps_a_crontab(self):
        assert self.edit(args="[1]").status_code == 303
        assert {f"{run.planned:%a %d}" for run in schedule.upcoming(3, prefix="a")} == {"Fri 13"}
        assert LogEntry.objects.get().get_change_message() == "Changed Arguments."

    def test_an_outage_is_explained(self):
        with patch("anchorbeat.Schedule.status", side_effect=StoreUnavailable("<b>Down</b>")):
            self.assertContains(self.client.get(LIST), "&lt;b&gt;Down", status_code=503)

    def test_the_admins_usual_addresses_work(self):
        self.edit(args="[1]")
        self.assertContains(self.client.get("/admin/"), f'href="{LIST}a/change/"')
        for page, status in {"a/": 302, "?q=a&p=2": 200, "?state=x": 400, "x/change/": 404}.items():
            assert self.client.get(LIST + page).status_code == status, page
