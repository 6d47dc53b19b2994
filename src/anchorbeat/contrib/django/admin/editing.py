"""The shared form for an entry, as a Django form."""

from typing import Any

from django import forms
from django.contrib.admin.widgets import AdminTextareaWidget, AdminTextInputWidget

from anchorbeat.console.forms import FIELDS, EntryForm
from anchorbeat.contrib.django.models import Entry


def _field(key: str) -> forms.Field:
    label, help_text, choices = FIELDS[key]
    widget = AdminTextInputWidget({"list": "zones"} if key == "zone" else None)
    if choices or key == "task":
        widget = forms.Select(choices=[(each, each.capitalize()) for each in choices])
    elif key in ("args", "kwargs"):
        widget = AdminTextareaWidget({"rows": 2})
    is_required = key in ("name", "task", "trigger")
    return forms.CharField(label=label, help_text=help_text, widget=widget, required=is_required)


class ReadOnlyForm(forms.ModelForm):
    class Meta:
        model = Entry
        fields = ()


class AdminForm(ReadOnlyForm):
    """All the checking is the shared form's. This only shows its values and its errors."""

    initial: dict[str, Any]

    def __init__(self, *args: Any, shared: EntryForm, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        name = self.instance.name or None
        self.fields.update({key: _field(key) for key in FIELDS if not (name and key == "name")})
        self.fields["version"] = forms.CharField(widget=forms.HiddenInput, required=False)
        self.shared = shared
        self.initial = self.shared.initial | (self.initial if name is None else {})
        tasks = [(task, task) for task in self.shared.tasks]
        self.fields["task"].widget.choices = [("", "---------"), *tasks]

    def clean(self) -> None:
        for key, problem in self.shared.errors.items():
            if key not in self.errors:
                self.add_error(key or None, problem)
        self.instance.name = self.shared.name
