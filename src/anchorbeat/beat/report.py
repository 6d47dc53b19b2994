"""Telling people and programs about a batch once it is checkpointed: logs, signals, counts."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import LoadedEntry
from anchorbeat.model.alerts import logger
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.run import Run
from anchorbeat.triggers.instants import to_datetime

# A larger batch is summed up in one line: logging a run costs more than sending it.
_MOST_LINES = 100
_MOST_ERRORS_REMEMBERED = 100_000
_FAILURES = ("error", "delayed")
_LEVELS = {
    "error": logging.ERROR,
    "delayed": logging.ERROR,
    "limit": logging.WARNING,
    "missed": logging.WARNING,
    "edited": logging.WARNING,
}


class Reporter:
    def __init__(self, context: Context, schedule: str) -> None:
        self._context, self._schedule, self._signals = context, schedule, context.signals
        # The last error of each entry that has not been sent since, so that it is logged once.
        self._errors: dict[str, str] = {}

    def report(
        self,
        sent: Sequence[OutgoingMessage],
        notes: Sequence[Outcome],
        loaded: Mapping[str, LoadedEntry],
    ) -> None:
        self._context.on_sent(sent)
        self._report_sent(sent)
        failed = {outcome.name for outcome in notes if outcome.kind in _FAILURES}
        for name in {message.entry.name for message in sent} - failed if self._errors else ():
            self._errors.pop(name, None)
        if len(self._errors) > _MOST_ERRORS_REMEMBERED:
            self._errors.clear()
        alike: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
        for outcome in notes:
            if outcome.is_skip or outcome.kind == "delayed":
                self._context.tally[self._schedule, outcome.kind] += max(outcome.runs, 1)
                self._signal(outcome, loaded.get(outcome.name))
                if self._is_news(outcome):
                    alike[outcome.kind, outcome.detail].append(outcome)
        for (kind, detail), outcomes in alike.items():
            who = repr(outcomes[0].name)
            if others := len({outcome.name for outcome in outcomes}) - 1:
                who += f" and {others} more entries"
            runs = sum(outcome.runs for outcome in outcomes)
            what = "Holding back" if kind == "delayed" else f"Skipped ({kind}) {runs} run(s) of"
            level, why = _LEVELS.get(kind, logging.INFO), f": {detail!r}" if detail else ""
            logger.log(level, "%s %s%s", what, who, why, extra={"event": kind})

    def _report_sent(self, sent: Sequence[OutgoingMessage]) -> None:
        self._context.tally[self._schedule, "sent"] += len(sent)
        if len(sent) > _MOST_LINES:
            logger.info("Sent %d due tasks", len(sent), extra={"event": "sent"})
        elif logger.isEnabledFor(logging.INFO):
            for entry in (message.entry for message in sent):
                logger.info(
                    "Sent due task %r (%r)", entry.name, entry.task, extra={"event": "sent"}
                )
        if sent and self._signals.is_heard("run_sent"):
            for message in sent:
                run, task_id = message.run, message.task_id(self._context.namespace)
                self._signals.send("run_sent", run.name, run=run, task_id=task_id)

    def _is_news(self, outcome: Outcome) -> bool:
        if outcome.kind not in _FAILURES:
            return True
        previous, self._errors[outcome.name] = self._errors.get(outcome.name), outcome.detail
        return previous != outcome.detail

    def _signal(self, outcome: Outcome, loaded: LoadedEntry | None) -> None:
        signals = self._signals
        if loaded is None or not (
            signals.is_heard("run_skipped") or signals.is_heard("send_failed")
        ):
            return
        name, kind, detail = outcome.name, outcome.kind, outcome.detail
        if kind == "delayed" and loaded.entry.has_own_trigger:  # That may be what hangs.
            run = Run(name, to_datetime(outcome.last, loaded.entry.trigger.zone), None, None)
        else:
            run = Run.of(name, loaded.entry.trigger, outcome.last)
        if kind in _FAILURES:
            signals.send("send_failed", name, run=run, detail=detail)
        if outcome.is_skip:
            signals.send(
                "run_skipped", name, run=run, reason=kind, detail=detail, count=outcome.runs
            )
