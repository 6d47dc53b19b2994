"""Asking `when` about many runs in one go, which in a burst costs a fraction of asking for each."""

import time
from collections.abc import Sequence
from contextlib import suppress

from anchorbeat.beat.context import Context
from anchorbeat.model.expansion import is_wanted
from anchorbeat.model.message import OutgoingMessage

# All the time that the loop gives to user code.
_NAPS, _NAP_SECONDS = 20, 0.001


def quick_answers(context: Context, runs: Sequence[OutgoingMessage]) -> dict[OutgoingMessage, bool]:
    """Return what `when` says of the first runs, up to one where it is slow or raises."""
    job = context.offload((is_wanted(run) for run in runs), quick_answers)
    answers, naps = list[bool](), 0
    with suppress(Exception):  # The backlog asks about that run again, and reports the error.
        for answer in job:
            if answer is not None:
                answers.append(answer)
            elif (naps := naps + 1) > _NAPS:
                break
            else:
                time.sleep(_NAP_SECONDS)
    return dict(zip(runs, answers, strict=False))
