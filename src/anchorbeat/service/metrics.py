"""A replica's state, for Prometheus. No label names an entry, so the series stay few."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from threading import Thread
from time import sleep
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from anchorbeat.beat.replica import Replica
from anchorbeat.errors import InvalidSetting, StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.model.entry import DEFAULT_SCHEDULE
from anchorbeat.model.outcome import Reason
from anchorbeat.model.record import UNFINISHED, RunState
from anchorbeat.store import END_OF_TIME
from anchorbeat.store.runs import Unfinished, count_unfinished
from anchorbeat.store.tables import (
    ALL,
    DEADLINES,
    ENTRIES,
    FAILING,
    PROGRESS,
    index,
    read_index,
)
from anchorbeat.triggers.instants import SECOND

_OUTCOMES = ("sent", "delayed", *get_args(Reason))
_FINAL_STATES = [state for state in get_args(RunState) if state not in UNFINISHED]
_BUCKETS = (0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600)
# Seconds between two readings of the store.
_REFRESH = 5


def serve_metrics(replica: Replica, address: str, port: int) -> None:
    """Answer from a thread of its own, for as long as the process lives."""
    registry, collector = CollectorRegistry(), ReplicaCollector(replica)
    registry.register(collector)
    try:
        start_http_server(port, address, registry)
    except OSError as error:
        raise InvalidSetting(
            f"Cannot serve metrics on {address}, port {port} ({error}). "
            "Give each replica on a host its own anchorbeat_metrics_port."
        ) from None
    Thread(target=collector.keep_counting, name="anchorbeat-metrics", daemon=True).start()


class _Counted(NamedTuple):
    entries: int
    backlog: int
    overdue: int


class ReplicaCollector(Collector):
    """A scrape reads only memory, so it is answered while the store is away."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._context = replica, replica.context
        self._counted: dict[str, _Counted] = {}
        self._failing: int | None = None
        self._unfinished: Unfinished | None = None
        self._durations = Histogram(
            "anchorbeat_run_duration_seconds",
            "From a run's start to its end",
            ["schedule"],
            registry=None,
            buckets=_BUCKETS,
        )
        self._context.on_duration = self._observe

    def keep_counting(self) -> None:
        while True:
            try:
                with suppress(StoreUnavailable):  # The loop reports an outage.
                    self.count()
            except Exception:
                logger.exception("Unexpected error in counting entries. It will be tried again.")
            # Until the first tick, the replica does not know its schedules.
            sleep(_REFRESH if self._counted else 0.2)

    def count(self) -> None:
        """Read from the store what a replica does not have in memory."""
        repository, electors = self._context.repository, self._replica.electors.copy()
        entries, counted = self._entries(), {}
        for name, elector in electors.items():
            reached = elector.dispatcher.reached if elector.dispatcher else 0
            behind = (index(phase, name) for phase in ("next", "waiting"))
            backlog = sum(
                repository.count_due(PROGRESS, each, 0, reached + 1)[0] for each in behind
            )
            [overdue] = repository.count_due(DEADLINES, index("overdue", name), 0, END_OF_TIME)
            counted[name] = _Counted(entries[name], backlog, overdue)
        self._counted, self._failing = counted, repository.count(FAILING)
        self._unfinished = count_unfinished(repository, self._context.clock.now(), repository.now())

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, label: str = "schedule") -> GaugeMetricFamily:
            return GaugeMetricFamily(f"anchorbeat_{name}", meaning, labels=[label])

        def counter(name: str, meaning: str, label: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"anchorbeat_{name}", meaning, labels=["schedule", label])

        context = self._context
        runs = counter("runs", "Messages sent and runs skipped", "outcome")
        finished = counter("finished_runs", "Runs that have ended", "state")
        leads = gauge("leader", "1 if this replica leads the schedule")
        entries = gauge("entries", "Entries in the schedule")
        lag = gauge("lag_seconds", "The age of the checkpoint, or of the oldest run owed")
        backlog = gauge("backlog_entries", "Entries that are catching up, or waiting")
        overdue = gauge("overdue_entries", "Entries with a run that has missed its deadline")
        for name, elector in self._replica.electors.copy().items():
            for outcome in _OUTCOMES:
                runs.add_metric([name, outcome], context.tally[name, outcome])
            for state in _FINAL_STATES:
                finished.add_metric([name, state], context.tally[name, f"finished:{state}"])
            leads.add_metric([name], elector.lease.is_trusted)
            dispatcher, counted = elector.dispatcher, self._counted.get(name)
            if counted:
                entries.add_metric([name], counted.entries)
                overdue.add_metric([name], counted.overdue)
            if dispatcher and dispatcher.reached:
                oldest = min(
                    dispatcher.reached, dispatcher.entries.backlog.oldest_due() or END_OF_TIME
                )
                lag.add_metric([name], max(0, context.clock.now() - oldest) / SECOND)
                backlog.add_metric([name], counted.backlog if counted else 0)
        reachable = gauge("server_up", "0 while the server refuses or does not answer", "server")
        for server in ("store", "broker"):
            reachable.add_metric([server], f"the {server}" not in context.alerts.current)
        yield from (runs, finished, leads, entries, lag, backlog, overdue, reachable)
        yield from self._durations.collect()
        if self._failing is not None:
            meaning = "Entries, of all schedules, whose latest finished run failed"
            yield GaugeMetricFamily("anchorbeat_failing_entries", meaning, self._failing)
        if self._unfinished:
            yield from _unfinished_metrics(self._unfinished, context.clock.now())

    def _entries(self) -> Counter[str]:
        """Count a named schedule's entries by its indexes. The default one has all the rest."""
        repository = self._context.repository
        in_code = Counter(entry.policy.schedule for entry in self._context.declared.values())
        entries: Counter[str] = Counter()
        for name in repository.indexes(PROGRESS):
            if name != ALL and (schedule := read_index(name)[1]) != DEFAULT_SCHEDULE:
                entries[schedule] += repository.count_due(PROGRESS, name, 0, END_OF_TIME)[0]
        entries |= in_code
        del entries[DEFAULT_SCHEDULE]
        entries[DEFAULT_SCHEDULE] = in_code.total() + repository.count(ENTRIES) - entries.total()
        return +entries

    def _observe(self, schedule: str, duration: int) -> None:
        self._durations.labels(schedule).observe(duration / SECOND)


def _unfinished_metrics(unfinished: Unfinished, now: int) -> Iterator[Metric]:
    """These figures are for all schedules together, since schedules share queues and workers."""
    meaning = "Runs that have been sent and have not ended"
    states = GaugeMetricFamily("anchorbeat_unfinished_runs", meaning, labels=["state"])
    for state in ("queued", "running", "retrying"):
        states.add_metric([state], unfinished.states[state])
    meaning = "How long the oldest run has waited on a queue that no worker serves"
    unserved = GaugeMetricFamily("anchorbeat_unserved_queue_seconds", meaning, labels=["queue"])
    for queue, (_, since) in unfinished.unserved.items():
        unserved.add_metric([queue], max(now - since, 0) / SECOND)
    meaning, age = "How long the oldest queued run has waited", now - unfinished.since["queued"]
    yield GaugeMetricFamily("anchorbeat_oldest_queued_seconds", meaning, max(age, 0) / SECOND)
    yield from (states, unserved)
