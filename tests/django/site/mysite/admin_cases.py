"""What the admin refuses and logs, for requests that no page offers."""

from unittest.mock import patch

from celery.schedules import crontab
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.test import TestCase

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

    def act(self, action, *names, **more):
        return self.client.post(LIST, {"action": action, "_selected_action": names, **more})

    def edit(self, name="a", **changes):
        values = self.client.get(f"{LIST}a/change/").context["adminform"].form.initial
        return self.client.post(f"{LIST}{name}/change/", NEW | values | changes)

    def test_each_action_needs_its_own_permission_and_is_logged(self):
        for verb, request in (
            ("add", lambda: self.client.post(f"{LIST}add/", NEW)),
            ("change", lambda: self.edit(args="[1]")),
            ("pause", lambda: self.act("pause", "a", index=0)),
            ("pause", lambda: self.act("resume", "a", index=0)),
            ("run", lambda: self.act("run_now", "a", index=0)),
            ("delete", lambda: self.act("delete_selected", "a", post="yes")),
            ("delete", lambda: self.client.post(f"{LIST}b/delete/", {"post": "yes"})),
        ):
            before, logged = schedule.list(), LogEntry.objects.count()
            self.lack(verb)
            request()
            assert (schedule.list(), LogEntry.objects.count()) == (before, logged), verb
            self.lack()
            request()
            assert schedule.list() != before and LogEntry.objects.count() == logged + 1, verb

    def test_looking_needs_a_permission(self):
        self.lack("view", "change", "add")
        for page in ("", "a/change/", "a/history/", "preview/"):
            assert self.client.get(LIST + page).status_code == 403, page

    def test_an_entry_in_code_is_neither_changed_nor_deleted(self):
        assert self.edit("in code").status_code == 403
        assert self.client.post(f"{LIST}in code/delete/", {"post": "yes"}).status_code == 403
        self.assertContains(self.act("delete_selected", "a", "in code", post="yes"), "in code")
        assert schedule.get("a")

    def test_only_tasks_on_offer_are_taken(self):
        self.assertContains(self.client.post(f"{LIST}add/", NEW | {"task": "celery.map"}), "offer")
        self.assertContains(self.client.post(f"{LIST}add/", {}), "required")
        assert not schedule.get("b")

    def test_saving_keeps_a_crontab(self):
        assert self.edit(args="[1]").status_code == 302
        assert {f"{run.planned:%a %d}" for run in schedule.upcoming(3, prefix="a")} == {"Fri 13"}
        assert LogEntry.objects.get().get_change_message() == "Changed Arguments."

    def test_an_outage_is_explained(self):
        with patch("anchorbeat.Schedule.status", side_effect=StoreUnavailable("<b>Down</b>")):
            self.assertContains(self.client.get(LIST), "&lt;b&gt;Down", status_code=503)

    def test_odd_addresses_lead_back(self):
        for page in ("?state=x", "?colour=red", "nobody/change/", "%20/change/"):
            assert self.client.get(LIST + page).status_code == 302, page
