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
from anchorbeat.store.repository import Repository, Transaction, Writes
from anchorbeat.store.tables import FORMAT, FORMATS, LEASES, META, Meta, check_format, new_key
from anchorbeat.store.upgrade import format1, format2
from anchorbeat.store.upgrade.paging import Stage

# The bookmark is the number of a stage, and a place in it.
_BOOKMARK = "upgrade"
# For each earlier format, the stage at which its conversion starts.
_FIRST_STAGE = {"1": 0, "2": 7}


def ensure_current(repository: Repository, *, may_upgrade: bool = True) -> Meta:
    """Return the store's identity, having set the store up or upgraded it if need be.

    An upgrade stops older beats for good, which is too much for a caller that only wants to read.
    """
    stages: list[Stage] = []
    while True:
        found = repository.get_many(FORMATS, ["format", "store", _BOOKMARK])
        stored, meta = found.get("format"), META.read("store", found.get("store"))
        check_format(stored)
        if stored in _FIRST_STAGE and not may_upgrade:
            raise StoreUnavailable(
                "The stored schedule has the format of an earlier release of anchorbeat, whose "
                "beat may still be using it. Upgrade beat first: it converts the schedule when it "
                "starts."
            )
        is_raised = stored == str(FORMAT) and meta is not None
        if meta and is_raised and _BOOKMARK not in found:
            return meta
        repository = repository.apart()  # Beat would wait for a caller's transaction.
        if not is_raised:
            _raise_format(repository, found, meta)
            continue
        stages = stages or _stages(repository)
        if repository.transact(partial(_take_step, stages, found[_BOOKMARK])):
            logger.info("The stored schedule is upgraded", extra={"event": "upgrade"})


def _raise_format(repository: Repository, found: dict[str, str], meta: Meta | None) -> None:
    writes, first_stage = Writes(), _FIRST_STAGE.get(found.get("format", ""))
    for key in ("format", "store", _BOOKMARK):
        writes.expect(FORMATS, key, found.get(key))
    if first_stage is not None:
        # The space makes the next commit fail of an older process that is still converting.
        writes.put(FORMATS, _BOOKMARK, found.get(_BOOKMARK, dumps([first_stage, None])) + " ")
        _end_leases(repository, writes)
    writes.put(FORMATS, "format", str(FORMAT))
    writes.put(META, "store", meta or Meta(uuid4().hex[:12]))
    if repository.commit(writes) and first_stage is not None:
        logger.warning(
            "Upgrading the stored schedule to format %d. Beats and clients of the earlier release "
            "can no longer use it, and runs stay owed until a beat of this release is running.",
            FORMAT,
            extra={"event": "upgrade"},
        )


def _stages(repository: Repository) -> list[Stage]:
    """The first seven are numbered as in release 0.2.0, which may have begun the conversion.

    An older standby may take a lease just as the format is raised, so leases are ended again.
    """
    end_leases = partial(_end_leases, repository)
    from_format_1 = format1.Converter(repository).stages()
    return [end_leases, *from_format_1, *format2.stages(repository), end_leases]


def _take_step(stages: list[Stage], bookmark: str, tx: Transaction) -> bool:
    """Stage the step that the bookmark names, and move that on. Return whether it is the last."""
    if tx.get(FORMATS, _BOOKMARK) != bookmark:  # Another process has taken it.
        return False
    number, after = json.loads(bookmark)
    reached = stages[number](tx, after)
    number += reached is None
    is_last: bool = number == len(stages)
    tx.put(FORMATS, _BOOKMARK, None if is_last else dumps([number, reached]))
    return is_last


def _end_leases(repository: Repository, writes: Writes, after: None = None) -> None:
    """A sitting leader checks its lease with each write, and not the format."""
    for key, _ in repository.scan(format1.SCHEDULES, prefix="lease:"):
        writes.put(format1.SCHEDULES, key, None)
    for schedule, lease in repository.scan(LEASES):
        writes.put(LEASES, schedule, lease._replace(holder=None, term=new_key()))
