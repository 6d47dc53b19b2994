"""Run with `python manage.py test`. Each test starts with an empty schedule."""

from datetime import timedelta

from django.contrib.auth.models import User
from django.test import TestCase
from django.utils import timezone

from anchorbeat import every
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

    def test_an_edit_by_staff_lasts_until_the_customer_chooses_a_time(self):
        self.choose("monday at 9am")
        name = f"{self.prefix}report"
        schedule.update(name, trigger=every("friday at 9am"), jitter=60)
        self.tenant.refresh_from_db()
        self.tenant.name = "flowers"
        self.tenant.save()
        self.assertEqual(f"{schedule.get(name).next_run:%a}", "Fri")
        self.assertContains(self.choose("monday at 9am"), "is sent on Monday")
        self.assertEqual(schedule.get(name).keywords["jitter"], 60)

    def test_a_one_off_that_has_passed_blocks_nothing_and_is_not_sent_again(self):
        Tenant.objects.filter(pk=self.tenant.pk).update(report_time="2020-01-01 09:00, Asia/Tokyo")
        self.assertRedirects(self.choose("2020-01-01 09:00"), f"/tenants/{self.tenant.pk}/")
        self.assertEqual(schedule.count(prefix=self.prefix), 0)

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
