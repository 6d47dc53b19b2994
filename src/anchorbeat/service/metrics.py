"""A replica's state, for Prometheus. No label names an entry, so the series stay few."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from threading import Thread
from time import sleep
from typing import get_args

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
from anchorbeat.triggers.instants import SECOND, seconds_since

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


class ReplicaCollector(Collector):
    """A scrape reads only memory, so it is answered while the store is away."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._context = replica, replica.context
        # What `count` last read from the store.
        self._counted: list[Metric] = []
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
            sleep(_REFRESH if self._counted and self._counted[0].samples else 0.2)

    def count(self) -> None:
        """Read from the store what a replica does not have in memory."""
        repository, electors = self._context.repository, self._replica.electors.copy()
        entries, backlog, overdue = self._entries(), Counter[str](), {}
        for name, elector in electors.items():
            [overdue[name]] = repository.count_due(
                DEADLINES, index("overdue", name), 0, END_OF_TIME
            )
            if reached := elector.dispatcher and elector.dispatcher.reached:
                for listed_in in (index("next", name), index("waiting", name)):
                    backlog[name] += repository.count_due(PROGRESS, listed_in, 0, reached + 1)[0]
        now = self._context.clock.now()
        self._counted = [
            _gauge(
                "entries", "Entries in the schedule", {name: entries[name] for name in electors}
            ),
            _gauge("backlog_entries", "Entries that are catching up, or waiting", backlog),
            _gauge("overdue_entries", "Entries with a run that has missed its deadline", overdue),
            GaugeMetricFamily(
                "anchorbeat_failing_entries",
                "Entries, of all schedules, whose latest finished run failed",
                repository.count(FAILING),
            ),
            *_unfinished_metrics(count_unfinished(repository, now, repository.now()), now),
        ]

    def collect(self) -> Iterator[Metric]:
        context, electors = self._context, self._replica.electors.copy()
        now, lags = context.clock.now(), {}
        for name, elector in electors.items():
            if (dispatcher := elector.dispatcher) and dispatcher.reached:
                oldest = dispatcher.entries.backlog.oldest_due() or END_OF_TIME
                lags[name] = seconds_since(min(dispatcher.reached, oldest), now)
        leads = {name: elector.lease.is_trusted for name, elector in electors.items()}
        up = {each: f"the {each}" not in context.alerts.current for each in ("store", "broker")}
        yield from (
            self._counter("runs", "Messages sent and runs skipped", "outcome", _OUTCOMES),
            self._counter(
                "finished_runs", "Runs that have ended", "state", _FINAL_STATES, "finished:"
            ),
            _gauge("leader", "1 if this replica leads the schedule", leads),
            _gauge("lag_seconds", "The age of the checkpoint, or of the oldest run owed", lags),
            _gauge("server_up", "0 while the server refuses or does not answer", up, "server"),
            *self._durations.collect(),
            *self._counted,
        )

    def _counter(
        self, name: str, meaning: str, label: str, values: Sequence[str], prefix: str = ""
    ) -> Metric:
        """Return the tally for each schedule and value. The tally's keys have the `prefix`."""
        counter = CounterMetricFamily(f"anchorbeat_{name}", meaning, labels=["schedule", label])
        for schedule, value in product(self._replica.electors.copy(), values):
            counter.add_metric([schedule, value], self._context.tally[schedule, prefix + value])
        return counter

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
    states = {state: unfinished.states[state] for state in ("queued", "running", "retrying")}
    yield _gauge("unfinished_runs", "Runs that have been sent and have not ended", states, "state")
    yield _gauge(
        "unserved_queue_seconds",
        "How long the oldest run has waited on a queue that no worker serves",
        {queue: seconds_since(since, now) for queue, (_, since) in unfinished.unserved.items()},
        "queue",
    )
    yield GaugeMetricFamily(
        "anchorbeat_oldest_queued_seconds",
        "How long the oldest queued run has waited",
        seconds_since(unfinished.since["queued"], now),
    )


def _gauge(name: str, meaning: str, values: Mapping[str, float], label: str = "schedule") -> Metric:
    gauge = GaugeMetricFamily(f"anchorbeat_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
