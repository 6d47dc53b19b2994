"""Setting a store up, or taking it from format 1 or 2 to the present one.

One commit raises the format and takes the old leases away, after which no older beat or client can
change the schedule. It also writes a bookmark. Each page is then converted in a commit that expects
the bookmark and moves it, so any number of processes may work at once, and any may be killed. The
last commit deletes the bookmark, and nobody uses the store before that.
"""

import json
from functools import partial
from uuid import uuid4

from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.store.codec import dumps
from anchorbeat.store.drivers.base import Change, Store
from anchorbeat.store.repository import Repository, Transaction, Writes
from anchorbeat.store.tables import FORMAT, FORMATS, LEASES, META, Meta, check_format, new_key
from anchorbeat.store.upgrade import format1, format2
from anchorbeat.store.upgrade.format1 import Converter

_BOOKMARK = "upgrade"
# The bookmark is a stage and a place in it. The stages before this one take format 1 to format 2.
# Their numbers are those of release 0.2.0, so that a conversion which it began can be finished.
_FROM_FORMAT_2 = 7
_FORMAT_2_PAGES = (format2.entries, format2.pauses, format2.successes, format2.histories)


def ensure_current(repository: Repository, *, may_upgrade: bool = True) -> Meta:
    """Return the store's identity, having set the store up or upgraded it if need be.

    An upgrade stops older beats for good, which is too much for a caller that only wants to read.
    """
    converter = None
    while True:
        found = repository.get_many(FORMATS, ["format", "store", _BOOKMARK])
        stored, meta = found.get("format"), META.read("store", found.get("store"))
        check_format(stored)
        if stored in ("1", "2") and not may_upgrade:
            raise StoreUnavailable(
                "The stored schedule has the format of an earlier release of anchorbeat, whose "
                "beat may still be using it. Upgrade beat first: it converts the schedule when it "
                "starts."
            )
        if stored != str(FORMAT) or meta is None or _BOOKMARK in found:
            repository = repository.apart()  # Beat would wait for a caller's transaction.
        if stored != str(FORMAT) or meta is None:
            _raise_format(repository.store, found, meta)
        elif _BOOKMARK in found:
            converter = converter or Converter(repository.store, repository.now())
            _take_step(repository, converter, found[_BOOKMARK])
        else:
            return meta


def _raise_format(store: Store, found: dict[str, str], meta: Meta | None) -> None:
    writes, meta = Writes(), meta or Meta(uuid4().hex[:12])
    for key in ("format", "store", _BOOKMARK):
        writes.expect(FORMATS, key, found.get(key))
    if is_old := found.get("format") in ("1", "2"):
        start = dumps([0 if found["format"] == "1" else _FROM_FORMAT_2, None])
        # The space makes the next commit fail of an older process that is still converting.
        writes.put(FORMATS, _BOOKMARK, found.get(_BOOKMARK, start) + " ")
        _end_leases(store, writes)
    writes.put(FORMATS, "format", str(FORMAT))
    writes.put(META, "store", meta)
    if store.format1.commit(writes.change) and is_old:
        logger.warning(
            "Upgrading the stored schedule to format %d. Beats and clients of the earlier release "
            "can no longer use it, and runs stay owed until a beat of this release is running.",
            FORMAT,
            extra={"event": "upgrade"},
        )


def _end_leases(store: Store, writes: Writes) -> None:
    """A sitting leader checks its lease with each write, and not the format."""
    leases = format1.rows(store, format1.SCHEDULES, "lease:")
    if ended := {f"lease:{schedule}": None for schedule, _ in leases}:
        writes.change.put[format1.SCHEDULES] = {**ended}
    for schedule, lease in Repository(store).scan(LEASES):
        writes.put(LEASES, schedule, lease._replace(holder=None, term=new_key()))


def _take_step(repository: Repository, converter: Converter, bookmark: str) -> None:
    store, writes = repository.store, Writes()
    pages = [
        converter.schedules,
        converter.removed,
        converter.stored,
        converter.declared,
        converter.pauses,
    ]
    stage, after = json.loads(bookmark)
    writes.expect(FORMATS, _BOOKMARK, bookmark)
    if stage == 0:
        # A schedule may have got its first lease just before the format was raised.
        _end_leases(store, writes)
        writes.put(FORMATS, _BOOKMARK, dumps([1, None]))
        store.format1.commit(writes.change)
    elif stage <= len(pages):
        last = pages[stage - 1](writes, after)
        writes.put(FORMATS, _BOOKMARK, dumps([stage + (last is None), last]))
        repository.commit(writes)
    elif stage < _FROM_FORMAT_2:
        _delete_format_1(store)
        writes.put(FORMATS, _BOOKMARK, dumps([_FROM_FORMAT_2, None]))
        repository.commit(writes)
    elif stage < _FROM_FORMAT_2 + len(_FORMAT_2_PAGES):
        repository.transact(partial(_convert_page, store, bookmark))
    else:
        _end_leases(store, writes)  # An older standby may have taken one as the format was raised.
        writes.put(FORMATS, _BOOKMARK, None)
        if repository.commit(writes):
            logger.info("The stored schedule is upgraded", extra={"event": "upgrade"})


def _convert_page(store: Store, bookmark: str, tx: Transaction) -> None:
    if tx.get(FORMATS, _BOOKMARK) == bookmark:
        stage, after = json.loads(bookmark)
        last = _FORMAT_2_PAGES[stage - _FROM_FORMAT_2](store, tx, after)
        tx.put(FORMATS, _BOOKMARK, dumps([stage + (last is None), last]))


def _delete_format_1(store: Store) -> None:
    # The rows that name the schedules go last, so that this can be resumed.
    led = [name for name, _ in format1.rows(store, format1.META, "schedule:")]
    whole = [format1.ROSTER, format1.PAUSES, format1.HISTORY, format1.STANDBYS, format1.SCHEDULES]
    parts = [(table, "") for table in (*map(format1.backlog_table, led), *whole)]
    parts += [(format1.META, prefix) for prefix in ("folded", "stored:", "schedule:")]
    for table, prefix in parts:
        after = None
        while page := format1.read_page(store, table, after, prefix):
            store.apply([Change(put={table: dict.fromkeys(page)})], {})
            after = list(page)[-1]
    for log in (format1.CHANGES, format1.JOURNAL):
        store.format1.drop_log(log)
    store.format1.drop_cells()
