"""The form field and the model field."""

from django import forms
from django.core import serializers
from django.core.exceptions import ValidationError
from django.template import Context, Template
from django.test import TestCase
from django.utils import timezone

from anchorbeat import cron, every
from anchorbeat.contrib.django.forms import RecurrenceField
from mysite.models import Customer

CustomerForm = forms.modelform_factory(Customer, fields=["report"])


class PlainForm(forms.Form):
    when = RecurrenceField()


class Fields(TestCase):
    def test_words_and_cron_are_stored_with_their_zone(self):
        for text, made in (("weekday at 9am", every), ("30 2 * * *", cron)):
            form = CustomerForm({"report": text, "report_zone": "Europe/Paris"})
            assert form.is_valid(), form.errors
            customer = Customer.objects.get(pk=form.save().pk)
            assert customer.report == made(text, tz="Europe/Paris")
            page = str(CustomerForm(instance=customer))
            assert f'{text}"' in page and '"Europe/Paris" selected' in page
            assert not CustomerForm(form.data, instance=customer).has_changed()
            shown = Template("{{ customer.report }}").render(Context({"customer": customer}))
            assert shown == customer.report.describe()

    def test_the_zone_defaults_to_the_current_one(self):
        with timezone.override("Asia/Tokyo"):
            assert '"Asia/Tokyo" selected' in str(PlainForm())
            form = PlainForm({"when": "day at 9am"})
            assert form.is_valid()
        assert form.cleaned_data["when"] == every("day at 9am", tz="Asia/Tokyo")
        assert 'value="0 9 * * *"' in str(PlainForm(initial={"when": cron("0 9 * * *")}))

    def test_mistakes_are_validation_errors(self):
        for text, zone, code in (
            ("<b>100%</b>", "UTC", "invalid"),
            ("day at 9am", "Mars/Olympus", "invalid"),
            ("23 hours", "UTC", "too_frequent"),
            ("0 0,23 1,31 * *", "UTC", "too_frequent"),
            ("2001-01-01 09:00", "UTC", "past"),
        ):
            form = CustomerForm({"report": text, "report_zone": zone})
            assert form.has_error("report", code), (text, form.errors)
            assert "<b>" not in str(form) and "timedelta" not in str(form)
        assert PlainForm({"when": " ", "when_zone": "UTC"}).has_error("when", "required")

    def test_the_advice_for_an_abbreviated_zone_works(self):
        for text, zone in (
            ("weekday at 9am America/New_York", "Europe/Paris"),
            ("weekday at 9am EST", "America/New_York"),
        ):
            form = PlainForm({"when": text, "when_zone": zone})
            assert form.is_valid(), form.errors
            assert form.cleaned_data["when"] == every("weekday at 9am", tz="America/New_York")
        assert PlainForm({"when": "weekday at 9am EST", "when_zone": "Europe/Paris"}).errors

    def test_a_one_off_that_has_passed_may_stay(self):
        customer = Customer.objects.create(report="2001-01-01 09:00, Europe/Paris")
        for text, is_valid in (("2001-01-01 09:00", True), ("2001-01-02 09:00", False)):
            form = CustomerForm({"report": text, "report_zone": "Europe/Paris"}, instance=customer)
            assert form.is_valid() == is_valid

    def test_a_model_takes_text_and_checks_it(self):
        assert Customer().report == every("day at 9am")
        for text in ("hour", "nonsense"):
            with self.assertRaises(ValidationError):
                Customer(report=text).full_clean()
        with self.assertRaisesRegex(ValueError, "only the times"):
            Customer.objects.create(report=every("day", catch_up="none"))

    def test_it_can_be_emptied_and_dumped(self):
        form = CustomerForm({"report": "", "report_zone": "UTC"})
        assert Customer.objects.get(pk=form.save().pk).report is None
        customer = Customer.objects.create(report=cron("0 9 * * *", tz="Asia/Tokyo"))
        [loaded] = serializers.deserialize("json", serializers.serialize("json", [customer]))
        assert loaded.object.report == customer.report
