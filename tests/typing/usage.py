"""Calls as users write them, for mypy and pyright. This file is never run.

Both report a `type: ignore` that is not needed, so each one marks a call that they must reject.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import assert_type
from zoneinfo import ZoneInfo

from celery import Celery, chain, group
from celery.schedules import crontab
from dateutil.relativedelta import relativedelta
from sqlalchemy.orm import Session

from anchorbeat import Recurrence, Run, Schedule, at, cron, current_run, every
from anchorbeat.control.views import Effect, EntryView, OutcomeView, Status

app = Celery("shop")
schedule = Schedule(app)
nine = cron("0 9 * * *", tz="Asia/Kolkata", jitter="10 minutes")


@cron("0 2 * * *", deadline="1 hour", pause_after=5, overlap="wait")
@app.task
def export() -> None:
    if run := current_run():
        assert_type(run.scheduled_at, datetime)
        assert_type(run.last_success_at, datetime | None)


@app.task(name="shop.digest")
def digest(user_id: int) -> None: ...


class FullMoon:
    def next_after(self, instant: datetime) -> datetime | None: ...


def tenants(run: Run) -> Iterator[tuple[int, dict[str, int]]]:
    yield 1, {"user_id": 1}


def declare() -> None:
    assert_type(every("1 day", start=time(9)), Recurrence)
    every(minutes=5, start="09:00", until=date(2030, 1, 1), tz=ZoneInfo("Europe/Paris"))
    every(timedelta(hours=1), catch_up="all", catch_up_limit=10, grace=30, immediately=True)
    every(relativedelta(months=1), exclude=[date(2030, 12, 25)], renamed_from="old")
    every(FullMoon(), when=lambda run: run.scheduled_at.day > 1, for_each=tenants)
    cron("@daily", args=[1], kwargs={"a": 1}, options={"queue": "slow"}, schedule="reports")
    at(datetime.now(UTC) + timedelta(days=30), name="trial")

    every("1 day", overlap="never")  # type: ignore[arg-type]
    cron("0 9 * * *", timezone="UTC")  # type: ignore[call-arg]


def change(session: Session) -> None:
    assert_type(schedule.add("a", digest.s(42), nine), Effect)
    schedule.add("a", digest, 30)
    schedule.add("a", "shop.digest", "every weekday at 9", paused=True)
    schedule.add("a", chain(digest.s(1), digest.si(2)), crontab(minute="0"))
    schedule.add("a", group(digest.s(1), digest.s(2)), timedelta(hours=1))
    schedule.add("a", export, datetime.now(UTC))
    schedule.add("a", export, FullMoon())
    assert_type(schedule.add_many((f"a{n}", digest.s(n), nine) for n in range(9)), Counter[Effect])
    rows = [("a:1", "shop.digest", nine)]
    schedule.sync("a:", rows)
    schedule.update("a", trigger=every("1 hour"), jitter=5)
    schedule.pause("a", note="The address bounces", until=date(2030, 1, 1))
    schedule.backfill("a", "2025-02-01", date(2025, 2, 28), dry_run=True)
    assert_type(schedule.using(session).remove("a"), bool)

    schedule.add("a", nine, digest.s(42))  # type: ignore[arg-type]
    schedule.add("a", nine, "shop.digest")  # type: ignore[arg-type]
    schedule.add("a", timedelta(hours=1), digest.s(42))  # type: ignore[arg-type]
    schedule.add(nine, "a", digest.s(42))  # type: ignore[arg-type]
    schedule.add_many([("a", nine, "shop.digest")])  # type: ignore[list-item]


async def in_a_view(session: Session) -> None:
    assert_type(await schedule.aadd("a", digest.s(42), nine, paused=True), Effect)
    assert_type(await schedule.using(session).aget("a"), EntryView | None)
    assert_type(await schedule.alist(prefix="a", health="failing"), list[EntryView])
    assert_type(await schedule.arun_now(name="a"), OutcomeView)
    assert_type(await schedule.astatus(max_lag=5), Status)
    async for entry in schedule.ascan(prefix="a"):
        assert_type(entry, EntryView)

    await schedule.aadd("a", nine, digest.s(42))  # type: ignore[arg-type]
    await schedule.apause("a", notes="misspelt")  # type: ignore[call-arg]
