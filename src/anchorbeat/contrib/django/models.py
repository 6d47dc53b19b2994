"""The model field for a recurrence, and the model that the admin's permissions belong to."""

from datetime import timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.db import connections, models
from django.db.models.query_utils import DeferredAttribute

from anchorbeat import Recurrence
from anchorbeat.app.stores import django_database
from anchorbeat.contrib.django import forms
from anchorbeat.control.formatting import clean
from anchorbeat.model.entry import LONGEST_NAME
from anchorbeat.triggers import duration, rule_to_text

__all__ = ["RecurrenceField"]


class _Parsing(DeferredAttribute):
    """Text that is assigned becomes a recurrence. Bad text is left for `full_clean` to report."""

    def __set__(self, instance: models.Model, value: Any) -> None:
        vars(instance)[self.field.attname] = self.field.from_db_value(value)


class RecurrenceField(models.Field):
    """Holds a `Recurrence`, as a line of text. `shortest` is the least time between two runs."""

    description = "When something recurs"
    descriptor_class = _Parsing

    def __init__(self, *args: Any, shortest: float | timedelta | str | None = None, **kwargs: Any):
        if isinstance(kwargs.get("default"), Recurrence):  # Django would call it.
            kwargs["default"] = _as_text(kwargs["default"])
        super().__init__(*args, **kwargs)
        self.shortest = shortest
        self._least = 0 if shortest is None else duration(shortest, "shortest")

    def deconstruct(self) -> tuple[Any, ...]:
        name, path, args, kwargs = super().deconstruct()
        return name, path, args, kwargs | ({"shortest": self.shortest} if self._least else {})

    def get_internal_type(self) -> str:
        return "TextField"

    def to_python(self, value: Any) -> Recurrence | None:
        if value in self.empty_values:
            return None
        return value if isinstance(value, Recurrence) else forms.read_recurrence(value)

    def from_db_value(self, value: str | None, *_: Any) -> Recurrence | str | None:
        """One row that was edited by hand must not keep a whole query from loading."""
        try:
            return self.to_python(value)
        except ValidationError:
            return value

    def get_prep_value(self, value: Any) -> str | None:
        if (recurrence := self.to_python(value)) is None:
            return None if self.null else ""
        return _as_text(recurrence)

    def value_from_object(self, obj: models.Model) -> Any:
        value = super().value_from_object(obj)
        return _as_text(value) if isinstance(value, Recurrence) else value

    def validate(self, value: Any, model_instance: models.Model) -> None:
        super().validate(value, model_instance)
        if value:
            forms.refuse_too_frequent(value, self._least)

    def formfield(self, **kwargs: Any) -> Any:
        own = {"form_class": forms.RecurrenceField, "shortest": self.shortest}
        return super().formfield(**own | kwargs)


def _as_text(recurrence: Recurrence) -> str:
    if recurrence != Recurrence(recurrence.rule):
        raise ValueError(
            f"A RecurrenceField keeps only the times of {recurrence!r}: "
            "give its other keywords when you add the entry."
        )
    return rule_to_text(recurrence.rule)


class _NoRows(models.Manager):
    def get_queryset(self) -> Any:
        return super().get_queryset().none()


class Entry(models.Model):
    """Stands for an entry in the admin and its log. It has no table: use `Schedule`."""

    # A CharField this long would draw a warning from Django's checks on MySQL.
    name = models.TextField(primary_key=True, max_length=LONGEST_NAME)

    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        verbose_name_plural = "entries"
        permissions = (
            ("pause_entry", "Can pause and resume entry"),
            ("run_entry", "Can run entry"),
        )

    def __str__(self) -> str:
        return clean(self.name)


class _RowsIfAny(models.QuerySet):
    def using(self, alias: str) -> Any:
        """`dumpdata` calls this. A project whose state is elsewhere has no such table."""
        rows = super().using(alias)
        tables = connections[rows.db].introspection.table_names()
        return rows if self.model._meta.db_table in tables else rows.none()


class StoredRow(models.Model):
    """A row of the store, so that `dumpdata` and `loaddata` carry the schedule. Use `Schedule`."""

    scope, name = models.BinaryField(), models.BinaryField()
    # The table's real key is scope, name and key together, which Django 4.2 cannot express.
    key = models.BinaryField(primary_key=True)
    value = models.BinaryField()
    due_index = models.BinaryField(null=True)
    due = models.BigIntegerField(null=True)
    terms = models.BinaryField(null=True)

    objects = _RowsIfAny.as_manager()

    class Meta:
        managed = False
        db_table = "anchorbeat_rows"
        base_manager_name = "objects"
        default_permissions = ()

    def _save_table(self, *args: Any) -> bool:
        """`loaddata` bypasses `save`, and would overwrite every row that has the same `key`."""
        values = (getattr(self, field.name) for field in self._meta.fields)
        row = [bytes(value) if isinstance(value, memoryview) else value for value in values]
        # Django passes the database's alias as the fifth argument.
        django_database(args[4]).restore(row)
        return True
