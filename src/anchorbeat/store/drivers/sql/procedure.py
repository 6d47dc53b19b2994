"""Changes on PostgreSQL, through a function: one round trip, and plans that the server keeps.

The function takes steps, one for each row, in the order for locking. A step has nine fields: its
action, whether the table is counted, the table, the key, the expected body, and the row's body,
index, instant and terms. Bytes are in hex, a dash stands for none, and a question mark expects
anything.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from anchorbeat.store.drivers.base import Change, Table
from anchorbeat.store.drivers.sql.session import (
    BATCH_BYTES,
    COUNTS,
    DEADLINE,
    ROWS,
    SCHEMA,
    Conflict,
    Session,
    statement_batches,
    text,
)
from anchorbeat.store.drivers.sql.writers import Found, Keys, columns_of, tables_of

# A changed function needs a new name, since releases share a database during a deploy.
_NAME = f"{SCHEMA}anchorbeat_apply_2"
_ROWS_AT_ONCE = 5000

_THIS = "scope = our_scope AND name = row_name AND key = row_key"
_SLOTS = "scope = our_scope AND name = row_name AND slot"
_INSERT = f"""INSERT INTO {ROWS} (scope, name, key, value, due_index, due, terms)
  VALUES (our_scope, row_name, row_key, coalesce(body, ''), row_index, row_due,
    decode(field[9], 'hex'))
  ON CONFLICT DO NOTHING"""
_UPDATE = f"""UPDATE {ROWS}
  SET value = body, due_index = row_index, due = row_due, terms = decode(field[9], 'hex')
  WHERE {_THIS}"""

# It returns NULL if an expectation fails, and otherwise the bodies of the wanted rows.
DEFINITION = f"""
CREATE OR REPLACE FUNCTION {_NAME}(our_scope bytea, steps text, wanted text)
RETURNS text LANGUAGE plpgsql
SET lock_timeout = '{DEADLINE}s' SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $function$
DECLARE
  step text; field text[]; action text; growth int; free bigint;
  grown bytea[] = '{{}}'; growths int[] = '{{}}';
  row_name bytea; row_key bytea; expected bytea; body bytea; row_index bytea; row_due bigint;
BEGIN
  BEGIN
    FOREACH step IN ARRAY string_to_array(steps, ';') LOOP
      field = string_to_array(step, ',', '-');
      action = field[1]; row_name = decode(field[3], 'hex'); row_key = decode(field[4], 'hex');
      body = decode(field[6], 'hex'); row_index = decode(field[7], 'hex'); row_due = field[8]::int8;
      growth = 0;
      IF field[5] IS NULL THEN
        {_INSERT};
        IF NOT FOUND THEN RAISE SQLSTATE 'AB001'; END IF;
        IF body IS NULL THEN DELETE FROM {ROWS} WHERE {_THIS}; ELSE growth = 1; END IF;
      ELSIF field[5] <> '?' THEN
        expected = decode(field[5], 'hex');
        IF action = 'put' THEN
          {_UPDATE} AND value = expected;
        ELSIF action = 'delete' THEN
          DELETE FROM {ROWS} WHERE {_THIS} AND value = expected;
          growth = -1;
        ELSE
          PERFORM FROM {ROWS} WHERE {_THIS} AND value = expected FOR SHARE;
        END IF;
        IF NOT FOUND THEN RAISE SQLSTATE 'AB001'; END IF;
      ELSIF action = 'add' THEN
        {_INSERT};
        IF FOUND THEN growth = 1; END IF;
      ELSE
        -- Another transaction may insert or delete the row between the two statements.
        LOOP
          IF action = 'put' THEN {_UPDATE}; ELSE DELETE FROM {ROWS} WHERE {_THIS}; END IF;
          IF FOUND THEN growth = growth - (action = 'delete')::int; EXIT; END IF;
          {_INSERT};
          IF FOUND THEN growth = 1; EXIT WHEN action = 'put'; END IF;
        END LOOP;
      END IF;
      IF growth <> 0 AND field[2] = '1' THEN
        grown = array_append(grown, row_name); growths = array_append(growths, growth);
      END IF;
    END LOOP;
  EXCEPTION WHEN SQLSTATE 'AB001' THEN
    RETURN NULL;
  END;

  IF cardinality(grown) > 0 THEN
    FOR row_name, growth IN SELECT n, sum(g) FROM unnest(grown, growths) u (n, g) GROUP BY n LOOP
      FOR free IN SELECT slot FROM {COUNTS} WHERE {_SLOTS} > 0 LOOP
        BEGIN
          UPDATE {COUNTS} SET total = total + growth WHERE {_SLOTS} = (
            SELECT slot FROM {COUNTS} WHERE {_SLOTS} = free FOR UPDATE SKIP LOCKED);
          IF FOUND THEN growth = 0; EXIT; END IF;
        EXCEPTION WHEN serialization_failure THEN
          -- This slot is newer than the snapshot of the app's transaction. Another will do.
        END;
      END LOOP;
      IF growth <> 0 THEN
        INSERT INTO {COUNTS} VALUES (our_scope, row_name, 1 + random() * 1e18, growth);
      END IF;
    END LOOP;
  END IF;

  IF wanted = '' THEN RETURN ''; END IF;
  RETURN array_to_string(ARRAY(
    SELECT (
      SELECT encode(value, 'hex') FROM {ROWS} WHERE scope = our_scope
        AND name = decode(split_part(pair, ',', 1), 'hex')
        AND key = decode(split_part(pair, ',', 2), 'hex')
    ) FROM unnest(string_to_array(wanted, ';')) AS pair
  ), ',', '-');
END $function$"""


@dataclass
class PostgreSQLWriter:
    session: Session
    scope: bytes

    def read(self, keys: Keys) -> Found:
        return _by_table(keys, self._read(_pairs(keys)))

    def commit(self, change: Change, keys: Keys) -> Found:
        """Apply a change and then read rows, or raise Conflict."""
        steps = [step for table in tables_of(change) for step in self._steps(table, change)]
        pairs = _pairs(keys)
        if len(steps) + len(pairs) <= _ROWS_AT_ONCE and sum(map(len, steps)) <= BATCH_BYTES:
            return _by_table(keys, self._call(self.session.fetch_once, steps, pairs))
        with self.session.transaction():
            for batch in statement_batches(steps, _ROWS_AT_ONCE, map(len, steps)):
                self._call(self.session.fetch, batch, [])
            return self.read(keys)

    def _read(self, pairs: Sequence[str]) -> list[str]:
        parts = statement_batches(pairs, _ROWS_AT_ONCE, map(len, pairs))
        return [body for part in parts for body in self._call(self.session.fetch, [], part)]

    def _call(
        self, fetch: Callable[..., Sequence[Any]], steps: Sequence[str], pairs: Sequence[str]
    ) -> list[str]:
        statement = f"SELECT {_NAME}(decode('{self.scope.hex()}', 'hex'), %s, %s)"
        [[reply]] = fetch(statement, ";".join(steps), ";".join(pairs))
        if reply is None:
            raise Conflict
        return str(reply).split(",")

    def _steps(self, table: Table, change: Change) -> Iterator[str]:
        expect, (put, add) = change.expect.get(table, {}), change.writes(table)
        head = f"{table.is_counted:d},{table.name.encode().hex()}"
        for key in sorted({*expect, *put, *add}):
            written = "-,-,-,-"
            if row := put.get(key) or add.get(key):
                action = "put" if key in put else "add"
                written = ",".join(map(_field, columns_of(self.scope, table, key, row)))
            else:
                action = "delete" if key in put else "keep"
            expected = self._expected(table, key, expect[key]) if key in expect else "?"
            yield f"{action},{head},{key.encode().hex()},{expected},{written}"

    def _expected(self, table: Table, key: str, body: str | None) -> str:
        if body and "\N{REPLACEMENT CHARACTER}" in body:
            # A body that is not UTF-8 was read with replacement characters, and would never
            # match. So that such a row can be mended, its original bytes are expected instead.
            [stored] = self._read(_pairs({table: [key]}))
            if _body(stored) == body:
                return stored
        return "-" if body is None else body.encode().hex()


def _field(value: bytes | int | None) -> str:
    if isinstance(value, bytes):
        return value.hex()
    return "-" if value is None else str(value)


def _pairs(keys: Keys) -> list[str]:
    names = {table: table.name.encode().hex() for table in keys}
    return [f"{name},{key.encode().hex()}" for table, name in names.items() for key in keys[table]]


def _by_table(keys: Keys, bodies: list[str]) -> Found:
    rest = iter(bodies)
    return {table: [_body(next(rest)) for _ in listed] for table, listed in keys.items()}


def _body(stored: str) -> str | None:
    return None if stored == "-" else text(bytes.fromhex(stored))
