"""The schedule in Django's admin."""

from django.contrib import admin

from anchorbeat.contrib.django.admin.entries import EntryAdmin
from anchorbeat.contrib.django.models import Entry

__all__ = ["EntryAdmin"]

admin.site.register(Entry, EntryAdmin)
