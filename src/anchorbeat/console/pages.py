"""What each page reads, for its template. A host calls `respond` with a key of `PAGES`."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, get_args

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup, escape

from anchorbeat.console import display
from anchorbeat.console.forms import EntryForm, allowed_tasks, in_plain_words, zone_names
from anchorbeat.console.operations import (
    OPERATIONS,
    chosen_filters,
    entry_form,
    field_texts,
    outlook,
    perform,
)
from anchorbeat.console.request import EXPECTED, Failure, Request, act_once, new_token, receipt_of
from anchorbeat.control import formatting
from anchorbeat.control.read import upcoming
from anchorbeat.control.read.explaining import hold_in_words
from anchorbeat.control.views import Explanation, Health, Page, State
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.history import DEFAULT_LENGTH
from anchorbeat.triggers import zone_of
from anchorbeat.triggers.datetimes import read_instant
from anchorbeat.triggers.instants import MINUTE, SECOND, to_datetime, to_instant

_FOLDER = Path(__file__).with_name("templates")
_MOST_IN_TROUBLE = 5
# The operations whose page is the form for an entry.
_FORMS = ("add", "edit")
# The arguments that choose what the list shows. Its links and its bulk operations pass them on.
_LIST_ARGUMENTS = ("search", "task", "health", "state", "limit")


class Response(NamedTuple):
    body: str
    status: int = 200
    # Set for a page, which the host puts inside its own. Anything else is sent as it is.
    title: str = ""
    # A page that the browser had kept would pass for a fresh one.
    headers: dict[str, str] = {"Cache-Control": "no-store"}  # noqa: RUF012 - never changed


def respond(request: Request, page: str) -> Response:
    """Answer a request. This reads the store, so a host with an event loop calls it in a thread."""
    needed = OPERATIONS[page].permission if page in OPERATIONS else "view"
    if needed not in request.permissions and page not in _ASSETS:
        detail = f"This needs the permission anchorbeat.{needed}_entry."
        return _failed(request, page, request.refusal or Failure(403, "Not allowed", detail))
    try:
        return PAGES[page](request)
    except EXPECTED as error:
        return _failed(request, page, Failure.of(error))


def _failed(request: Request, page: str, failure: Failure) -> Response:
    """The forecast is fetched into a page that is already open, so it has no title."""
    return _render(
        request, "failure.html", "" if page == "forecast" else failure.headline, failure=failure
    )


def list_page(request: Request) -> Page:
    return request.schedule.page(
        **chosen_filters(request),
        after=request.text("after") or None,
        before=request.text("before") or None,
        last=bool(request.text("last")),
        limit=_number(request, "limit", 50, 1, 1000),
    )


def explanation_of(request: Request) -> Explanation:
    return request.schedule.explain(request.text("name"), runs=10, outcomes=2 * DEFAULT_LENGTH)


def _overview(request: Request) -> Response:
    schedule, page = request.schedule, list_page(request)
    status = schedule.status()
    names = [*dict.fromkeys([*status.overdue_names, *status.failing_names])][:_MOST_IN_TROUBLE]
    # The title shows in a tab that is in the background.
    is_wrong = display.verdict(status) or display.scheduler_problems(status)
    return _render(
        request,
        "overview.html",
        "⚠ Schedule" if is_wrong else "Schedule",
        status=status,
        counts=schedule.counts(),
        page=page,
        troubled=[entry for entry in map(schedule.get, names) if entry],
        tasks=sorted({*allowed_tasks(schedule), *(entry.task for entry in page.entries)}),
        filters={"health": get_args(Health), "state": get_args(State)},
    )


def _entry(request: Request) -> Response:
    schedule, explanation = request.schedule, explanation_of(request)
    entry = explanation.entry
    return _render(
        request,
        "entry.html",
        explanation.name,
        zone=zone_of(entry.zone) if entry and entry.zone else None,
        status=schedule.status(),
        explanation=explanation,
        gaps=schedule.gaps(entry.name) if entry and entry.task else None,
    )


def _forecast(request: Request) -> Response:
    return _render(request, "forecast.html", "", forecast=request.schedule.forecast())


def _next_runs(request: Request) -> Response:
    """The entries that run in a window: the coming hour, or the forecast's bar that holds `at`."""
    context, now = request.schedule._context, to_instant(request.schedule.now())
    at = _number(request, "at", now // SECOND, 0, 10**10) * SECOND
    is_bar = request.text("at") and not request.text("minutes")
    length = _number(request, "minutes", 15 if is_bar else 60, 1, 1440) * MINUTE
    if typed := request.text("from").strip():
        at = read_instant(typed, context.zone)
    elif is_bar:
        at -= at % length
    # Of a window that has begun, only the rest is still to come.
    start, end = max(at, now), at + length if at + length > now else now + length
    skip, task = _number(request, "skip", 0, 0, 10**9), request.text("task").strip()
    slot = upcoming.entries_between(context, start, end, upcoming.MOST_TRIED, skip)
    by_task = Counter[str]()
    for run in slot.runs:
        by_task[run.task] += run.runs
    return _render(
        request,
        "next.html",
        "Next runs",
        status=request.schedule.status(),
        start=to_datetime(start, context.zone),
        end=to_datetime(end, context.zone),
        found=[run for run in slot.runs if task in ("", run.task)],
        by_task=by_task,
        is_complete=slot.is_complete,
        at_once=upcoming.MOST_TRIED,
        skip=skip,
        offset=_number(request, "offset", 0, 0, upcoming.MOST_TRIED),
        limit=_number(request, "limit", 50, 1, 1000),
        query={"at": (end - length) // SECOND, "minutes": length // MINUTE, "task": task},
    )


def _operation(key: str, request: Request) -> Response:
    """Show an operation's form, or carry it out. If that fails, the form stays as it was sent."""
    if not request.is_post or request.text("preview"):
        return _form(request, key)
    try:
        done, receipt = act_once(request, partial(perform, request, key))
    except EXPECTED as error:
        return _form(request, key, Failure.of(error))
    if receipt.failure:
        return _form(request, key, Failure(*receipt.failure))
    page = "entry" if receipt.name else "overview"
    query = {"name": receipt.name, "done": done, **_list_query(request, key)}
    if receipt.stopped_after:
        # The same form comes next, for the rest, so that no entry is acted on twice.
        query |= {field: request.text(field) for field in OPERATIONS[key].fields}
        query |= {"all": "1", "after": receipt.stopped_after}
    if receipt.stopped_after or "view" not in request.permissions:
        page = key
    return Response("", 303, headers={"Location": _link(request, page, **query).unescape()})


def _form(request: Request, key: str, failure: Failure | None = None) -> Response:
    operation, is_editing = OPERATIONS[key], key in _FORMS
    # The entry that the page is about. In the form for a new entry, "name" is only a field.
    name = None if key == "add" else request.text("name")
    try:
        form = entry_form(request, name) if is_editing else outlook(request, operation)
    except EXPECTED as error:
        if not (failure or (is_editing and request.is_post)):
            raise
        # The store is down or the entry has gone, and what the user has typed must not be lost.
        failure = failure or Failure.of(error)
        form = EntryForm(request.schedule, name, field_texts(request.form)) if is_editing else []
    return _render(
        request,
        "edit.html" if is_editing else "confirm.html",
        operation.label,
        token=new_token(request.schedule),
        operation=operation,
        name=name,
        form=form,
        # A hold on one entry needs no prefix.
        fields={k: field for k, field in operation.fields.items() if not (name and k == "prefix")},
        failure=failure,
    )


def _asset(text: str, kind: str, request: Request) -> Response:
    """The address holds a digest of the content, so a browser may keep it for good."""
    caching = "private, max-age=31536000, immutable"
    return Response(
        text, headers={"Content-Type": f"{kind}; charset=utf-8", "Cache-Control": caching}
    )


def _list_query(request: Request, page: str = "") -> dict[str, str]:
    # The form for an entry has a field named "task" too.
    return {} if page in _FORMS else {key: request.text(key) for key in _LIST_ARGUMENTS}


def _number(request: Request, key: str, default: int, least: int, most: int) -> int:
    text = request.text(key) or str(default)
    if not (text.isdecimal() and len(text) < 12 and least <= int(text) <= most):
        raise InvalidSchedule(f"{key} is {shown(text)}: use {least} to {most}")
    return int(text)


def _link(request: Request, page: str, /, **query: object) -> Markup:
    return escape(request.address(page, {key: value for key, value in query.items() if value}))


def _render(
    request: Request, template: str, title: str, zone: tzinfo | None = None, **values: Any
) -> Response:
    """All times on a page are in one zone: an entry's on its own page, and elsewhere the app's."""
    now, receipt, failure = request.schedule.now(), None, values.get("failure")
    with suppress(*EXPECTED):
        receipt = receipt_of(request, request.text("done"))

    def local(moment: datetime) -> datetime:
        return moment.astimezone(zone or now.tzinfo)

    body = _TEMPLATES.get_template(template).render(
        {"query": _list_query(request)} | values,
        request=request,
        receipt=receipt,
        now=now,
        zone=zone or now.tzinfo,
        local=local,
        clock=lambda moment: formatting.clock_time(local(moment)),
        distance=partial(formatting.distance, now=now),
        link=partial(_link, request),
    )
    return Response(body, failure.status if failure else 200, formatting.clean(title))


_ASSETS = {
    "style": ((_FOLDER / "console.css").read_text("utf-8"), "text/css"),
    "script": ((_FOLDER / "console.js").read_text("utf-8"), "text/javascript"),
}
PAGES: dict[str, Callable[[Request], Response]] = {
    "overview": _overview,
    "entry": _entry,
    "next": _next_runs,
    "forecast": _forecast,
    **{key: partial(_operation, key) for key in OPERATIONS},
    **{key: partial(_asset, *asset) for key, asset in _ASSETS.items()},
}

# Whatever a template prints is escaped, has its passwords masked, and has its invisible characters
# spelled out. Only the value of a field is not cleaned ("verbatim"), as it must come back the same.
_TEMPLATES = Environment(
    loader=FileSystemLoader(_FOLDER),
    autoescape=True,
    finalize=lambda value: value if isinstance(value, Markup) else formatting.clean(str(value)),
    auto_reload=False,
    trim_blocks=True,
)
_TEMPLATES.filters |= {
    "verbatim": lambda text: escape(text.encode(errors="backslashreplace").decode()),
    "number": "{:,}".format,
    "state": display.state_of,
}
_TEMPLATES.tests["run"] = lambda outcome: bool(display.state_of(outcome))
_TEMPLATES.globals |= {
    "assets_version": sha256(repr(_ASSETS).encode()).hexdigest()[:12],
    "operations": OPERATIONS,
    "display": display,
    "counted": formatting.counted,
    "dated": formatting.dated,
    "span": formatting.span,
    "hold_in_words": hold_in_words,
    "in_plain_words": in_plain_words,
    "zone_names": zone_names,
}
