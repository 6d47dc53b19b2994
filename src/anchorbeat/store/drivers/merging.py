"""A batch of changes as one change, which writes each row once and so can lock rows in order."""

from collections.abc import Mapping, Sequence

from anchorbeat.store.drivers.base import Change, Table

Bodies = dict[Table, dict[str, str | None]]


def merge_all(changes: Sequence[Change]) -> Change | None:
    """Suppose that every change commits. Return None if that cannot be told without reading."""
    if len(changes) == 1:
        return changes[0]
    merged = Change()
    for change in changes:
        for table, expected in change.expect.items():
            put, add = merged.put.get(table, {}), merged.add.get(table, {})
            before = merged.expect.setdefault(table, {})
            for key, body in expected.items():
                if key in put:
                    row = put[key]
                    if (row and row[0]) != body:
                        return None
                elif key in add or before.setdefault(key, body) != body:
                    return None
        _include_writes(merged, change)
    return merged


def merge_given(changes: Sequence[Change], stored: Bodies) -> tuple[Change, list[bool]]:
    """Merge the changes that commit if the expected rows are as stored, and say which they are."""
    merged, committed = Change(), []

    def body_of(table: Table, key: str) -> str | None:
        body = stored[table][key]
        if key in merged.put.get(table, ()):
            row = merged.put[table][key]
        elif body is None:
            row = merged.add.get(table, {}).get(key)
        else:
            return body
        return row and row[0]

    for change in changes:
        expected = [(table, key) for table, rows in change.expect.items() for key in rows]
        committed.append(all(body_of(t, key) == change.expect[t][key] for t, key in expected))
        if committed[-1]:
            for table, key in expected:
                if key not in merged.put.get(table, ()):
                    merged.expect.setdefault(table, {})[key] = stored[table][key]
            _include_writes(merged, change)
    return merged, committed


def expected_keys(changes: Sequence[Change]) -> Mapping[Table, list[str]]:
    keys: dict[Table, list[str]] = {}
    for change in changes:
        for table, rows in change.expect.items():
            keys.setdefault(table, []).extend(rows)
    return keys


def _include_writes(merged: Change, change: Change) -> None:
    for table, rows in change.put.items():
        merged.put.setdefault(table, {}).update(rows)
        if add := merged.add.get(table):
            for key in rows:
                add.pop(key, None)
    for table, added in change.add.items():
        put, add = merged.put.get(table, {}), merged.add.setdefault(table, {})
        for key, row in added.items():
            if key in put:
                put[key] = put[key] or row
            else:
                add.setdefault(key, row)
