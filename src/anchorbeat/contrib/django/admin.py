"""The admin's side of the console: its permissions, its addresses and its log of changes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django.contrib import admin
from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.admin.utils import quote, unquote
from django.db import connections
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, path, reverse
from django.utils.html import format_html

from anchorbeat.console.pages import PAGES, respond
from anchorbeat.console.request import Request
from anchorbeat.contrib.django import schedule
from anchorbeat.contrib.django.models import Entry
from anchorbeat.control.formatting import clean
from anchorbeat.control.views import EntryView

__all__ = ["EntryAdmin"]

# The admin's index, its list of recent actions and users' own templates link to a model's pages by
# these names, so the console's pages have them where they can.
_USUAL_NAMES = {"overview": "changelist", "entry": "change"}


@dataclass(kw_only=True)
class _Request(Request):
    site: Any
    account: Any

    def address(self, page: str, query: dict[str, Any]) -> str:
        parts = [quote(query.pop("name"))] if page == "entry" else []
        view = f"{self.site.name}:anchorbeat_entry_{_USUAL_NAMES.get(page, page)}"
        return f"{reverse(view, args=parts)}?{urlencode(query)}".rstrip("?")

    def task_page(self, task_id: str) -> str | None:
        """With django-celery-results, a task's page is its stored result."""
        results = self._other_page("django_celery_results_taskresult_changelist")
        return results and f"{results}?{urlencode({'task_id': task_id})}"

    def source_page(self, entry: EntryView) -> str | None:
        row = entry.periodic_task_id
        return self._other_page("django_celery_beat_periodictask_change", row) if row else None

    def log(self, operation: str, changes: Mapping[str, str]) -> None:
        """Write to the admin's own log too."""
        super().log(operation, changes)
        LogEntry.objects.bulk_create(
            LogEntry(
                user=self.account,
                content_type=get_content_type_for_model(Entry),
                # PostgreSQL refuses a NUL in any text.
                object_id=subject.replace("\0", ""),
                object_repr=clean(subject)[:200],
                action_flag={"add": ADDITION, "remove": DELETION}.get(operation, CHANGE),
                change_message=clean(words),
            )
            for subject, words in changes.items()
        )

    def _other_page(self, view: str, *parts: object) -> str | None:
        with suppress(NoReverseMatch):  # That app is not installed.
            return str(reverse(f"{self.site.name}:{view}", args=parts))
        return None


@admin.register(Entry)
class EntryAdmin(admin.ModelAdmin):
    def has_pause_permission(self, request: Any) -> Any:
        return request.user.has_perm("anchorbeat.pause_entry")

    def has_run_permission(self, request: Any) -> Any:
        return request.user.has_perm("anchorbeat.run_entry")

    def has_view_permission(self, request: Any, obj: Entry | None = None) -> Any:
        """Whoever may pause or run entries has to find them first."""
        may_act = self.has_pause_permission(request) or self.has_run_permission(request)
        return may_act or super().has_view_permission(request, obj)

    def get_object(self, request: Any, object_id: str, from_field: Any = None) -> Entry:
        """Only Django's own page of an entry's changes asks this. They outlive the entry."""
        return Entry(name=object_id)

    def get_urls(self) -> list[Any]:
        view = self.admin_site.admin_view(self.console_view, cacheable=True)
        # Under ATOMIC_REQUESTS, a form's token would not be claimed until the request had ended,
        # and a failure would take the line for a run that was sent out of the log.
        view._non_atomic_requests = set(connections)
        # The admin's index finds a model's views through this.
        view.model_admin = self
        routes = {page: f"{page}/" for page in PAGES} | {
            "overview": "",
            "entry": "<path:object_id>/change/",
        }
        return [
            *(
                path(
                    route, view, {"page": page}, f"anchorbeat_entry_{_USUAL_NAMES.get(page, page)}"
                )
                for page, route in routes.items()
            ),
            path("<path:object_id>/delete/", view, {"page": "remove"}, "anchorbeat_entry_delete"),
            *(url for url in super().get_urls() if url.name in (None, "anchorbeat_entry_history")),
        ]

    def console_view(self, request: Any, page: str, object_id: str = "") -> Any:
        name = unquote(object_id)
        query = dict(request.GET.lists()) | ({"name": [name]} if name else {})
        # The admin's other lists call their search "q".
        query.setdefault("search", query.get("q", []))
        verbs = ("view", "add", "change", "delete", "pause", "run")
        field = '<input type="hidden" name="csrfmiddlewaretoken" value="{}">'
        ours = _Request(
            "the admin",
            schedule,
            query,
            dict(request.POST.lists()),
            is_post=request.method == "POST",
            user=request.user.get_username(),
            permissions={
                verb for verb in verbs if getattr(self, f"has_{verb}_permission")(request)
            },
            csrf_input=format_html(field, get_token(request)),
            site=self.admin_site,
            account=request.user,
        )
        body, status, title, headers = respond(ours, page)
        if not title:
            return HttpResponse(body, status=status, headers=headers)
        request.current_app = self.admin_site.name
        context = self.admin_site.each_context(request)
        context |= {"title": title, "body": body, "opts": self.opts, "name": name}
        template = "admin/anchorbeat/console.html"
        return TemplateResponse(request, template, context, status=status, headers=headers)
