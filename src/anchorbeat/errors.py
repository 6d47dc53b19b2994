"""Everything that anchorbeat raises on purpose."""

from reprlib import Repr

_brief = Repr()
_brief.maxstring = _brief.maxother = 100

# How a message quotes a user's value: short, and with control characters escaped.
shown = _brief.repr


class AnchorbeatError(Exception):
    """A problem whose message is meant for the user, and says what to do."""


class InvalidSchedule(AnchorbeatError, ValueError):
    """A trigger or an entry that could run at a wrong time, or never."""


class InvalidSetting(AnchorbeatError, ValueError):
    """A Celery setting that anchorbeat cannot work with."""


class NoStore(InvalidSetting):
    """Neither the settings nor the result backend give a place to keep the state."""


class StaleEdit(AnchorbeatError):
    """An edit was made from a version of an entry that has since changed."""


class UnknownEntry(AnchorbeatError, LookupError):
    """No entry has that name."""


class NotSent(AnchorbeatError):
    """A run that was asked for by hand has been turned down."""


class NewerFormat(AnchorbeatError):
    """The state was written by a later release, and must be left alone."""


class StoreUnavailable(AnchorbeatError):
    """The store refused or did not answer. A write may or may not have been applied."""


class SourceUnavailable(AnchorbeatError):
    """The scheduler to import from cannot be read."""


class BrokerUnavailable(AnchorbeatError):
    """The broker refused or did not answer. A message may or may not have arrived."""


class CorruptRecord(Exception):
    """A record that cannot be read. It must cost no more than what it describes."""
