"""The form field for a recurrence."""

from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils import timezone

from anchorbeat import InvalidSchedule, Recurrence
from anchorbeat.console.forms import as_sentence, read_trigger, trigger_fields, zone_names
from anchorbeat.contrib.django import schedule
from anchorbeat.control.edit.validation import SHORTEST_INTERVAL
from anchorbeat.triggers import duration
from anchorbeat.triggers.instants import DAY, SECOND
from anchorbeat.triggers.intervals import Length

__all__ = ["RecurrenceField"]

_LONGEST_TEXT = 500
# More than a year of daily runs, so that the end of every month and week is among them.
_RUNS_COMPARED = 400


def read_recurrence(text: Any, zone: str = "") -> Recurrence:
    try:
        return Recurrence(read_trigger(text, zone))
    except InvalidSchedule as error:
        raise ValidationError(as_sentence(str(error)), code="invalid") from None


def refuse_too_frequent(recurrence: Recurrence, least: int) -> None:
    least = max(least, SHORTEST_INTERVAL)
    _, runs = schedule.preview(recurrence, _RUNS_COMPARED)
    if any(gap < least / SECOND for gap in _gaps(runs)):
        shortest = Length(0, least, on_calendar=least % DAY == 0)
        raise ValidationError(
            "This is too often: leave at least %(shortest)s between runs.",
            code="too_frequent",
            params={"shortest": str(shortest)},
        )


def _gaps(runs: list[datetime]) -> list[float]:
    """Leave out those that a change of the clocks has shortened, so that a day is still a day."""
    gaps = [
        (round(later.timestamp() - earlier.timestamp(), 3), _offset_before(earlier), later)
        for earlier, later in pairwise(runs)
    ]
    steady = [gap for gap, offset, later in gaps if offset == later.utcoffset()]
    return steady or [gap for gap, *_ in gaps]


def _offset_before(run: datetime) -> timedelta | None:
    return datetime.fromtimestamp(run.timestamp() - 3600, run.tzinfo).utcoffset()


class _ZoneSelect(forms.Select):
    def optgroups(self, name: str, value: list[str], attrs: Any = None) -> Any:
        """An unusual zone that a recurrence already has stays on offer."""
        self.choices = [(zone, zone) for zone in dict.fromkeys([*zone_names(), *value]) if zone]
        return super().optgroups(name, value, attrs)


class _TextAndZone(forms.MultiWidget):
    # The label is for the text, and the zone has one of its own.
    use_fieldset = False

    def __init__(self) -> None:
        text = forms.TextInput({"placeholder": "weekday at 9am", "maxlength": _LONGEST_TEXT})
        super().__init__({"": text, "zone": _ZoneSelect({"aria-label": "Time zone"})})

    def id_for_label(self, id_: str) -> str:
        return f"{id_}_0"

    def decompress(self, value: Any) -> list[str]:
        text, zone = value or "", ""
        with suppress(ValidationError):
            if value:
                recurrence = value if isinstance(value, Recurrence) else read_recurrence(value)
                text, zone = trigger_fields(recurrence.rule)
                zone = zone or str(schedule.now().tzinfo)
        return [text, zone or timezone.get_current_timezone_name()]


class RecurrenceField(forms.Field):
    """Takes cron or words, and a zone, and gives a `Recurrence`.

    `shortest` is the least time between two runs. The zone starts as Django's current one.
    """

    widget = _TextAndZone

    def __init__(self, *, shortest: float | timedelta | str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._least = 0 if shortest is None else duration(shortest, "shortest")
        self._initial: Any = None

    def get_bound_field(self, form: forms.BaseForm, field_name: str) -> Any:
        bound = super().get_bound_field(form, field_name)
        # Each form has its own copy of a field, so the field may keep this form's initial value.
        self._initial = form.initial.get(field_name, self.initial)
        if isinstance(self._initial, Recurrence):
            bound.initial = self._initial  # Django would call it.
        return bound

    def to_python(self, value: Any) -> Recurrence | None:
        text, zone = value if isinstance(value, list) else _TextAndZone().decompress(value)
        if not (text := (text or "").strip()):
            return None
        if len(text) > _LONGEST_TEXT:
            raise ValidationError(f"Use at most {_LONGEST_TEXT} characters.", code="max_length")
        return read_recurrence(text, zone or timezone.get_current_timezone_name())

    def validate(self, value: Recurrence | None) -> None:
        super().validate(value)
        if value:
            # A one-off that has passed since it was saved must not block edits of the other fields.
            if not schedule.preview(value, 1)[1] and self.has_changed(self._initial, value):
                raise ValidationError("That has passed: give a later time.", code="past")
            refuse_too_frequent(value, self._least)

    def has_changed(self, initial: Any, data: Any) -> bool:
        with suppress(ValidationError):
            return not self.disabled and self.to_python(initial) != self.to_python(data)
        return True
