"""Django's own admin views, with `Schedule` wherever they would use the database."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import JsonResponse
from django.template.response import TemplateResponse
from django.urls import path
from django.utils.html import format_html

from anchorbeat.console.forms import FIELDS, EntryForm
from anchorbeat.contrib.django import schedule
from anchorbeat.contrib.django.admin import actions, listing
from anchorbeat.contrib.django.admin.editing import AdminForm, ReadOnlyForm
from anchorbeat.contrib.django.admin.listing import stand_in
from anchorbeat.contrib.django.forms import zone_names
from anchorbeat.contrib.django.models import Entry
from anchorbeat.control.formatting import clean, clock_time, dated, span
from anchorbeat.control.views import OutcomeView
from anchorbeat.errors import AnchorbeatError, InvalidSchedule, StaleEdit

_RUNS_SHOWN = 30


class _Selection(list[Entry]):
    """As much of a queryset as the admin's actions ask for."""

    model = Entry
    verbose_name, verbose_name_plural = "entry", "entries"

    def filter(self, pk__in: Iterable[str]) -> "_Selection":
        return _Selection(filter(None, map(_find, pk__in)))

    def count(self) -> int:  # type: ignore[override]
        return len(self)


def _find(name: str) -> Entry | None:
    view = None
    with suppress(InvalidSchedule):  # No entry could have that name.
        view = schedule.get(name)
    return stand_in(view) if view else None


class EntryAdmin(admin.ModelAdmin):
    list_display = (
        "__str__",
        *(listing.task, listing.when, listing.next_run),
        *(listing.state, listing.health, listing.source),
    )
    list_filter = (listing.StateFilter, listing.HealthFilter)
    list_per_page = 50
    search_fields = ("name",)
    search_help_text = "A part of an entry's name, or of its task's."
    sortable_by = ()
    readonly_fields = ("next_runs",)
    show_facets = getattr(getattr(admin, "ShowFacets", None), "NEVER", None)
    actions = (actions.pause, actions.resume, actions.run_now)

    class Media:
        css = {"all": ["anchorbeat/admin.css"]}  # noqa: RUF012
        js = ("anchorbeat/preview.js",)

    def has_pause_permission(self, request: Any) -> Any:
        return request.user.has_perm("anchorbeat.pause_entry")

    def has_run_permission(self, request: Any) -> Any:
        return request.user.has_perm("anchorbeat.run_entry")

    def has_change_permission(self, request: Any, obj: Entry | None = None) -> bool:
        return _is_editable(obj) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: Any, obj: Entry | None = None) -> bool:
        return _is_editable(obj) and super().has_delete_permission(request, obj)

    def has_view_or_change_permission(self, request: Any, obj: Entry | None = None) -> Any:
        return self.has_view_permission(request, obj) or self.has_change_permission(request)

    def get_urls(self) -> list[Any]:
        preview = self.admin_site.admin_view(self.preview_view)
        urls = [path("preview/", preview, name="anchorbeat_entry_preview"), *super().get_urls()]
        for url in urls:
            url.callback = self._guarded(url.callback)
        return urls

    def get_changelist(self, request: Any, **kwargs: Any) -> type:
        return listing.EntryList

    def changelist_view(self, request: Any, extra_context: Any = None) -> Any:
        extra = {"title": "Entries", "problems": lambda: [*map(clean, schedule.status().problems)]}
        return super().changelist_view(request, extra | (extra_context or {}))

    def response_action(self, request: Any, queryset: Any, **kwargs: Any) -> Any:
        return super().response_action(request, _Selection(), **kwargs)

    def get_object(self, request: Any, object_id: str, from_field: Any = None) -> Entry | None:
        return _find(object_id)

    def get_form(self, request: Any, obj: Entry | None = None, **kwargs: Any) -> Any:
        if not self._may_edit(request, obj):
            return ReadOnlyForm
        data = request.POST.dict() if request.method == "POST" else None
        return partial(AdminForm, shared=EntryForm.open(schedule, obj.name if obj else None, data))

    def get_fieldsets(self, request: Any, obj: Entry | None = None) -> list[Any]:
        if not self._may_edit(request, obj):
            return [(None, {"fields": [listing.task, listing.when, "details", listing.source]})]
        when = ["task", "trigger", "zone", "next_runs", "version"]
        rest = [key for key in FIELDS if key not in ("name", "args", "kwargs", *when)]
        return [
            (None, {"fields": when if obj else ["name", *when]}),
            ("Arguments", {"fields": ["args", "kwargs"]}),
            ("Options", {"fields": rest, "classes": ["collapse"]}),
        ]

    def next_runs(self, entry: Entry) -> Any:
        return format_html('<div id="preview" aria-live="polite">{}</div>', "-")

    def details(self, entry: Entry) -> str:
        view = entry.view.to_json()
        parts = {key: view[key] for key in ("args", "kwargs", "options")} | view["keywords"]
        shown = {
            key: json.dumps(value, ensure_ascii=False) for key, value in parts.items() if value
        }
        lines = (clean(f"{key}: {text}") for key, text in shown.items())
        return "\n".join(lines) or "-"

    def preview_view(self, request: Any) -> JsonResponse:
        if not (self.has_add_permission(request) or self.has_change_permission(request)):
            raise PermissionDenied
        form, now = EntryForm.open(schedule, data=request.GET.dict()), schedule.now()
        problem = form.errors.get("zone") or form.errors.get("trigger")
        runs = [dated(run, now) for run in form.next_runs]
        return JsonResponse({"text": problem or form.description, "runs": runs, "ok": not problem})

    def render_change_form(self, request: Any, context: Any, **kwargs: Any) -> Any:
        context["zones"] = zone_names()
        if entry := kwargs.get("obj"):
            explanation = schedule.explain(entry.name, outcomes=_RUNS_SHOWN)
            context["findings"] = list(map(clean, explanation.findings))
            context["runs"] = list(map(_row, explanation.history))
            context["summary"] = _summary(entry)
            context["may_pause"] = self.has_pause_permission(request)
            context["may_run"] = self.has_run_permission(request)
        return super().render_change_form(request, context, **kwargs)

    def save_model(self, request: Any, obj: Entry, form: AdminForm, change: bool) -> None:
        form.shared.save()

    def get_deleted_objects(self, objs: Any, request: Any) -> tuple[Any, ...]:
        names = [f"Entry: {each}" for each in objs]
        in_code = [f"Entry: {each} (declared in code)" for each in objs if not _is_editable(each)]
        return names, {"entries": len(names)}, set(), in_code

    def delete_model(self, request: Any, obj: Entry) -> None:
        schedule.remove(obj.name)

    def delete_queryset(self, request: Any, queryset: _Selection) -> None:
        for entry in queryset:
            self.delete_model(request, entry)

    def _may_edit(self, request: Any, obj: Entry | None) -> bool:
        return obj is None or self.has_change_permission(request, obj)

    def _guarded(self, view: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(view)
        def guarded(request: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                response = view(request, *args, **kwargs)
                # The templates ask the store too.
                return response.render() if isinstance(response, TemplateResponse) else response
            except AnchorbeatError as error:
                context = self.admin_site.each_context(request) | {"problem": clean(str(error))}
                context |= {"title": "Schedule", "opts": self.opts}
                status = 409 if isinstance(error, StaleEdit | InvalidSchedule) else 503
                template = "admin/anchorbeat/entry/problem.html"
                return TemplateResponse(request, template, context, status=status)

        # Under ATOMIC_REQUESTS, a failure would take a sent run's line out of the log.
        guarded._non_atomic_requests = set(connections)  # type: ignore[attr-defined]
        return guarded


def _summary(entry: Entry) -> dict[str, Any]:
    moment = entry.view.next_run
    parts = {"State": listing.state(entry), "Health": listing.health(entry)}
    return parts | {"Next run": moment and dated(moment, schedule.now())}


def _row(outcome: OutcomeView) -> dict[str, Any]:
    planned = " to ".join(map(clock_time, dict.fromkeys([outcome.first, outcome.last])))
    errors = [f"{part.label}: {part.error}" for part in outcome.parts if part.error]
    return {
        "planned": planned,
        "summary": clean(outcome.summary),
        "state": outcome.state,
        "took": None if outcome.seconds is None else span(outcome.seconds),
        "worker": clean(outcome.worker or ""),
        "errors": list(map(clean, errors or filter(None, [outcome.error or outcome.task_error]))),
    }


def _is_editable(entry: Entry | None) -> bool:
    view = getattr(entry, "view", None)
    return view is None or view.source != "code"
