"""Run with `python manage.py test`. Each test starts with an empty schedule."""

from datetime import timedelta

from django.contrib.auth.models import User
from django.test import TestCase
from django.utils import timezone

from anchorbeat.contrib.django import schedule
from tenants.models import Tenant


class EntriesTest(TestCase):
    def setUp(self):
        owner = User.objects.create_user("ada")
        self.client.force_login(owner)
        self.tenant = Tenant.objects.create(name="florist", owner=owner)
        self.prefix = f"tenant:{self.tenant.pk}:"

    def choose(self, text):
        data = {"report_time": text, "report_time_zone": "Asia/Tokyo"}
        return self.client.post(f"/tenants/{self.tenant.pk}/", data, follow=True)

    def test_a_customer_picks_a_report_time(self):
        self.assertContains(self.choose("5 minutes"), "leave at least 1 hour")
        self.assertContains(self.choose("monday at 9am"), "Your report")
        next_run = schedule.get(f"{self.prefix}report").next_run
        self.assertEqual(f"{next_run:%a %H:%M %Z}", "Mon 09:00 JST")

    def test_the_reminder_moves_with_the_trial(self):
        for days in (14, 30):
            self.tenant.trial_ends = timezone.now() + timedelta(days=days)
            self.tenant.save()
            [reminder] = schedule.list(prefix=self.prefix)
            self.assertEqual(reminder.next_run, self.tenant.trial_ends - timedelta(days=3))

    def test_deleting_a_tenant_removes_its_entries(self):
        self.choose("day at 9am")
        self.assertEqual(schedule.count(prefix=self.prefix), 1)
        self.tenant.delete()
        self.assertEqual(schedule.count(prefix=self.prefix), 0)
