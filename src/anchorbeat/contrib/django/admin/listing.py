"""The list of entries: its filters, its pages and its columns."""

from typing import Any, get_args

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.utils.html import format_html

from anchorbeat import InvalidSchedule
from anchorbeat.contrib.django import schedule
from anchorbeat.contrib.django.models import Entry
from anchorbeat.control.formatting import clean, clock_time, counted, distance
from anchorbeat.control.views import EntryView, Health, State

# The next page is the names after the last, which costs the same however far down it is.
_AFTER = "after"


def stand_in(view: EntryView) -> Entry:
    entry = Entry(name=view.name)
    entry.view = view
    return entry


class _Filter(admin.SimpleListFilter):
    values: tuple[str, ...]

    def lookups(self, request: Any, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, _label(value)) for value in self.values]

    def queryset(self, request: Any, queryset: Any) -> Any:
        return queryset


class StateFilter(_Filter):
    title = parameter_name = "state"
    values = get_args(State)


class HealthFilter(_Filter):
    title = parameter_name = "health"
    values = get_args(Health)


class EntryList(ChangeList):
    params: dict[str, Any]

    def get_filters_params(self, params: Any = None) -> dict[str, Any]:
        found = super().get_filters_params(params)
        return {key: value for key, value in found.items() if key != _AFTER}

    def get_results(self, request: Any) -> None:
        # Dropped from the parameters, so that a new search or filter starts at the top.
        for params in (self.params, getattr(self, "filter_params", {})):
            params.pop(_AFTER, None)
        after, size = request.GET.get(_AFTER) or None, self.list_per_page
        chosen: dict[str, Any] = {key: request.GET.get(key) or None for key in ("state", "health")}
        try:
            views = schedule.list(search=self.query.strip(), after=after, limit=size + 1, **chosen)
        except InvalidSchedule as error:
            if all(
                value in (None, *get_args(State), *get_args(Health)) for value in chosen.values()
            ):
                raise
            raise IncorrectLookupParameters from error
        self.result_list = list(map(stand_in, views[:size]))
        self.result_count = self.full_result_count = len(self.result_list)
        self.show_admin_actions, self.show_full_result_count = True, False
        self.can_show_all = self.multi_page = False
        self.paginator = None
        self.first_url = after and self.get_query_string()
        self.next_url = views[size:] and self.get_query_string({_AFTER: views[size - 1].name})

    def totals(self) -> str:
        counts = schedule.counts()
        kinds = {kind: getattr(counts, kind) for kind in ("paused", "held", "failing", "overdue")}
        total = counted(counts.declared + counts.stored, "entry", "entries")
        return ", ".join([f"{total} in all", *(f"{n:,} {kind}" for kind, n in kinds.items() if n)])


def task(entry: Entry) -> str:
    return clean(", ".join(entry.view.steps) or entry.view.task)


def when(entry: Entry) -> str:
    return clean(entry.view.trigger)


def next_run(entry: Entry) -> Any:
    moment = entry.view.next_run
    text = '<time datetime="{}" title="{}">{}</time>'
    return moment and format_html(
        text, moment.isoformat(), clock_time(moment), distance(moment, schedule.now())
    )


def state(entry: Entry) -> str:
    return _label(entry.view.state)


def health(entry: Entry) -> Any:
    if (word := entry.view.health) == "unknown":
        return None
    return format_html('<span class="health-{}">{}</span>', word, _label(word))


def source(entry: Entry) -> str:
    return "Code" if entry.view.source == "code" else "Stored"


def _label(word: str) -> str:
    return "OK" if word == "ok" else word.capitalize()
