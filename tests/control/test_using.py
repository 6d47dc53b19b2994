"""`Schedule.using`: changes that commit or roll back with the app's SQLAlchemy session."""

import asyncio

import pytest
from sqlalchemy import create_engine, orm, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.pool import NullPool

from anchorbeat import InvalidSchedule, Schedule, every
from anchorbeat.errors import InvalidSetting, NotSent, StaleEdit
from tests.store.places import new_app

HOURLY = every("1 hour")


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def new_database(request, tmp_path):
    if request.param == "sqlite":
        return (f"sqlite:///{tmp_path}/{number}.db" for number in range(9)).__next__
    return request.getfixturevalue(f"{request.param}_server").new_database


@pytest.fixture
def url(new_database):
    return new_database()


@pytest.fixture
def schedule(url):
    schedule = Schedule(new_app(anchorbeat_store_url=url, result_expires=None))
    yield schedule
    schedule.close()


@pytest.fixture
def session(url):
    with orm.Session(create_engine(url, poolclass=NullPool)) as session:
        session.execute(text("CREATE TABLE tenants (id INTEGER)"))
        session.commit()
        yield session


def states(schedule):
    return {entry.name: entry.state for entry in schedule.list()}


def test_changes_commit_and_roll_back_with_the_session(schedule, session):
    mine = schedule.using(session)
    assert mine.add("gone", "work", HOURLY) == "added"
    session.rollback()
    assert mine.add_many((name, "work", HOURLY) for name in "ab") == {"added": 2}
    session.commit()
    before = states(schedule)
    assert before.keys() == {"a", "b"}

    for end in (session.rollback, session.commit):
        assert mine.pause("a") and mine.remove("b")
        assert mine.add("c", "work", HOURLY) == "added"
        assert mine.add("c", "work", HOURLY) == "unchanged"
        assert mine.update("c", trigger=every("2 hours")) == "updated"
        assert states(mine) == {"a": "paused", "c": before["a"]}
        assert states(schedule) == before
        end()
    assert states(schedule) == {"a": "paused", "c": before["a"]}


def test_a_refusal_raises_at_once_and_leaves_the_transaction_usable(schedule, session):
    mine = schedule.using(session)
    session.execute(text("INSERT INTO tenants VALUES (1)"))
    mine.add("a", "work", HOURLY)
    with pytest.raises(InvalidSchedule):
        mine.add("b", "work", "now and then")
    with pytest.raises(StaleEdit):
        mine.add("a", "other", HOURLY, version="")
    with pytest.raises(NotSent, match="Commit first"):
        mine.run_now("a")
    session.commit()
    assert [(entry.name, entry.task) for entry in schedule.list()] == [("a", "work")]
    assert session.scalar(text("SELECT count(*) FROM tenants")) == 1


@pytest.mark.parametrize("keeps_a_schedule", [False, True])
def test_a_session_of_another_database_is_refused(schedule, new_database, keeps_a_schedule):
    elsewhere = new_database()
    other = Schedule(new_app(anchorbeat_store_url=elsewhere))
    if keeps_a_schedule:
        other.add("theirs", "work", HOURLY)
    with orm.Session(create_engine(elsewhere, poolclass=NullPool)) as session:
        with pytest.raises(InvalidSetting, match="not the session's database"):
            schedule.using(session).add("a", "work", HOURLY)
        session.commit()
    assert other.get("a") is None and schedule.get("a") is None
    other.close()


def test_an_awaited_call_uses_the_scoped_session_of_the_callers_thread(schedule, url):
    # SQLAlchemy 1.4 would tie an SQLite connection to the thread that made it.
    arguments = {"check_same_thread": False} if url.startswith("sqlite") else {}
    scoped = orm.scoped_session(orm.sessionmaker(create_engine(url, connect_args=arguments)))
    asyncio.run(schedule.using(scoped).aadd("a", "work", HOURLY))
    scoped.commit()
    scoped.bind.dispose()
    assert schedule.get("a")


def test_what_cannot_work_is_refused_at_once():
    schedule = Schedule(new_app(anchorbeat_store_url="memory://"))
    with pytest.raises(InvalidSetting, match="not the session's database"):
        schedule.using(orm.Session())
    with pytest.raises(TypeError, match=r"not 'AsyncSession'.*schedule\.aadd"):
        schedule.using(AsyncSession())
    with pytest.raises(TypeError, match="Session or Connection, not 'Engine'"):
        schedule.using(create_engine("sqlite://"))


@pytest.mark.parametrize("new_database", ["postgres", "mariadb"], indirect=True)
def test_an_open_transaction_holds_up_no_other_entry(schedule, session):
    """Our own connections give up on a lock within seconds, so a wait would be an error."""
    mine = schedule.using(session)
    mine.add("b", "work", HOURLY, paused=True)  # The store's very first use.
    for name in "ac":
        assert schedule.add(name, "work", HOURLY) == "added"
    assert schedule.pause("a") and schedule.remove("c")
    session.commit()
    assert states(schedule) == {"a": "paused", "b": "paused"}
