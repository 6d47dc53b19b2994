"""Pausing, resuming and running entries, from the list or from an entry's page."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.utils import quote
from django.shortcuts import redirect
from django.urls import reverse

from anchorbeat.contrib.django import schedule
from anchorbeat.control.formatting import clean, counted
from anchorbeat.errors import InvalidSchedule, NotSent, UnknownEntry


@admin.action(description="Pause selected entries", permissions=["pause"])
def pause(model_admin: Any, request: Any, entries: Any) -> Any:
    note = f"by {request.user.get_username()}, in the admin"
    return _each(model_admin, request, entries, "Paused", lambda name: schedule.pause(name, note))


@admin.action(description="Resume selected entries", permissions=["pause"])
def resume(model_admin: Any, request: Any, entries: Any) -> Any:
    return _each(model_admin, request, entries, "Resumed", schedule.resume)


@admin.action(description="Run selected entries now", permissions=["run"])
def run_now(model_admin: Any, request: Any, entries: Any) -> Any:
    return _each(model_admin, request, entries, "Sent a run of", schedule.run_now, "Sent a run")


def _each(
    model_admin: Any,
    request: Any,
    entries: Any,
    verb: str,
    act: Callable[[str], object],
    logged: str = "",
) -> Any:
    done = 0
    try:
        for entry in entries:
            try:
                if act(entry.name):
                    model_admin.log_change(request, entry, f"{logged or verb}.")
                    done += 1
            except (InvalidSchedule, NotSent, UnknownEntry) as error:
                model_admin.message_user(request, clean(str(error)), messages.ERROR)
    finally:  # An outage stops the rest, and the user must still learn what was done.
        level = messages.SUCCESS if done else messages.WARNING
        model_admin.message_user(request, f"{verb} {counted(done, 'entry', 'entries')}.", level)
    if "_stay" in request.POST and entries:
        page = f"{model_admin.admin_site.name}:anchorbeat_entry_change"
        return redirect(reverse(page, args=[quote(entries[0].name)]))
    return None
