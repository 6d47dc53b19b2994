"""Format 1 as the first release writes it, put straight into a store of the engine's rig."""

import json
from datetime import UTC

from anchorbeat.declare import make_entry
from anchorbeat.model.run import run_id
from anchorbeat.store.drivers.base import Change, Table
from anchorbeat.triggers.instants import to_datetime
from tests.beat.rig import NAMESPACE, Message, Rig, instant


def old_message(name, time, token="old", overlap="allow"):
    planned = instant(time)
    times = {"scheduled_at": to_datetime(planned).isoformat(), "zone": "UTC"}
    header = {"entry": name, "token": token, "overlap": overlap, **times}
    header |= {"previous_at": None, "next_at": None}
    task_id, fields = run_id(NAMESPACE, name, planned), tuple(header.items())
    return Message(name, planned, None, task_id, token, overlap, (), planned, None, fields)


class OldRig(Rig):
    """Its store is as an older leader has left it, with the cursor at the start."""

    def __init__(self, start, cursor_name=None):
        super().__init__(start)
        self.logs = {"changes": [], "journal": []}
        self.store.read_format1_log, self.store.drop_format1 = self._read_log, self._drop_logs
        self.put("meta", "format", 1)
        self.put("meta", "schedule:default", 1)
        self.put("schedules", "lease:default", {"holder": "old", "term": 1, "nonce": "4559b490"})
        cursor = [instant(start), cursor_name]
        checkpoint = {"format": 1, "cursor": cursor, "revision": 0, "digest": "", "high": None}
        self.put("schedules", "checkpoint:default", {**checkpoint, "serial": 9})

    def _read_log(self, log, after, limit):
        return list(enumerate(self.logs[log], 1))[after : after + limit]

    def _drop_logs(self, logs):
        self.logs |= {log: [] for log in logs}

    def put(self, table, key, data):
        text = data if isinstance(data, str) else json.dumps(data)
        rows = {Table(table, is_counted=table == "entries"): {key: (text, None, 0)}}
        self.store.apply([Change(put=rows)], {})

    def rows(self, table):
        return dict(self.store.scan(Table(table), limit=10_000))

    def append(self, log, data):
        self.logs[log].append(json.dumps(data))

    def enrol(self, recurrences, since, *absence):
        for name, recurrence in recurrences.items():
            entry = make_entry(name, "task", recurrence, UTC)
            jitter = f"~{entry.policy.jitter}" if entry.policy.jitter else ""
            row = [entry.trigger.fingerprint + jitter, instant(since), "default", *absence]
            self.put("roster", name, row)

    def store_entry(self, name, trigger, since, **policy):
        row = {"since": since, "policy": policy, "task": "task", "trigger": trigger}
        self.put("entries", name, row)

    def record_sent(self, name, *planned):
        for each in planned:
            self.append("journal", [each, [[each, [name]]], [], []])
