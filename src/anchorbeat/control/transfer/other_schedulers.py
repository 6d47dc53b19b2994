"""Another scheduler's entries, read into a document. The source is only ever read."""

from anchorbeat.control.context import ControlContext
from anchorbeat.control.transfer import django_celery_beat, redbeat
from anchorbeat.control.transfer.document import Document
from anchorbeat.control.transfer.foreign import as_document
from anchorbeat.errors import InvalidSetting, shown

_READERS = {"redbeat": redbeat.read, "django-celery-beat": django_celery_beat.read}
SCHEDULERS = tuple(_READERS)


def read_scheduler(context: ControlContext, scheduler: str, url: str | None) -> Document:
    if scheduler not in _READERS:
        raise InvalidSetting(f"{shown(scheduler)} cannot be read: use {' or '.join(SCHEDULERS)}")
    # Reading the code's entries comes first, since that also sets Django up.
    declared = context.declared
    try:
        source = _READERS[scheduler](context.app, url)
    except ModuleNotFoundError as error:
        raise InvalidSetting(
            f"Reading from {scheduler} needs that package, and {error.name} is missing: "
            "keep it installed until the import is done."
        ) from None
    names = [entry.name for entry in source.entries]
    return as_document(context, source, {*declared, *context.in_code(names)})
