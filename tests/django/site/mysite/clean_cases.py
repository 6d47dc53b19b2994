"""Every test adds the same entry, so each fails if another's is left. For either runner."""

from django.test import SimpleTestCase, TestCase, TransactionTestCase

from anchorbeat import Schedule
from mysite.celery import app

schedule = Schedule(app)
schedule.add("on import", "work", 60)


class Adds:
    expected = ("in code",)

    def test_one(self):
        assert tuple(each.name for each in schedule.list()) == self.expected
        assert schedule.add("a", "work", 60) == "added"
        assert Schedule(app).get("a")

    test_two = test_one


class WithRollback(Adds, TestCase):
    expected = ("for the class", "in code")

    @classmethod
    def setUpTestData(cls):
        schedule.add("for the class", "work", 60)


class WithFlush(Adds, TransactionTestCase):
    pass


class WithFlushAndNoSignal(Adds, TransactionTestCase):
    available_apps = ("mysite",)


class WithNoDatabase(Adds, SimpleTestCase):
    pass
