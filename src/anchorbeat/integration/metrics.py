"""A replica's state, for Prometheus. No label names an entry, so the series stay few."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from anchorbeat.engine.replica import Replica
from anchorbeat.errors import InvalidSetting
from anchorbeat.model.outcome import Reason
from anchorbeat.triggers.instants import SECOND

_OUTCOMES = ("sent", "delayed", *get_args(Reason))
# Those that have been open longest come first.
_GAPS_READ = 1000


def serve_metrics(replica: Replica, address: str, port: int) -> None:
    """Answer from a thread of its own, for as long as the process lives."""
    registry = CollectorRegistry()
    registry.register(_ReplicaCollector(replica))
    try:
        start_http_server(port, address, registry)
    except OSError as error:
        raise InvalidSetting(
            f"Cannot serve metrics on {address}, port {port} ({error}). "
            "Give each replica on a host its own anchorbeat_metrics_port."
        ) from None


class _ReplicaCollector(Collector):
    """Reads only memory, so it answers while the store is away."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, label: str = "schedule") -> GaugeMetricFamily:
            return GaugeMetricFamily(f"anchorbeat_{name}", meaning, labels=[label])

        context, catalog = self._replica.context, self._replica.catalog
        runs = CounterMetricFamily(
            "anchorbeat_runs", "Messages sent and runs skipped", labels=["schedule", "outcome"]
        )
        leads = gauge("leader", "1 if this replica leads the schedule")
        entries = gauge("entries", "Entries in the schedule")
        lag = gauge("lag_seconds", "The age of the checkpoint, or of the oldest run owed")
        backlog = gauge("backlog_entries", "Entries that are catching up, or waiting")
        for name, elector in self._replica.electors.copy().items():
            for outcome in _OUTCOMES:
                runs.add_metric([name, outcome], context.tally[name, outcome])
            leads.add_metric([name], elector.lease.is_trusted)
            entries.add_metric([name], len(catalog.schedules.get(name, ())))
            if leader := elector.leader:
                now = context.clock.now()
                gaps = [gap for gap in [*leader.backlog.gaps.values()] if not gap.is_asleep(now)]
                waits = (gap.lateness(now) for gap in gaps[:_GAPS_READ])
                lag.add_metric([name], max(0, now - leader.cursor.instant, *waits) / SECOND)
                backlog.add_metric([name], len(gaps))
        reachable = gauge("server_up", "0 while the server refuses or does not answer", "server")
        for server in ("store", "broker"):
            reachable.add_metric([server], f"the {server}" not in context.alerts.current)
        yield from (runs, leads, entries, lag, backlog, reachable)
