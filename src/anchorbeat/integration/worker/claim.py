"""The claim: of all the messages ever sent under one task id, the first to be received wins.

Each sending has a token of its own. A retry or a redelivery carries the winner's, and passes.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from anchorbeat.engine.copies import claim_key
from anchorbeat.stores.base import Store, Swap

_DAY = 24 * 3600
# A run can be sent again until it is this many runs old: the default catch_up_limit.
_RUNS = 1000


def claim(store: Store, task_id: str, header: Mapping[str, Any], seconds: float | None) -> bool:
    token = header["token"]
    swap = Swap(claim_key(task_id), None, token, seconds or _lifetime(header))
    return store.swap([swap]) == [token]


def _lifetime(header: Mapping[str, Any]) -> float:
    """Between a day and a week: frequent entries would otherwise fill the store."""
    if not header["next_at"]:
        return 7 * _DAY
    period = datetime.fromisoformat(header["next_at"]) - datetime.fromisoformat(
        header["scheduled_at"]
    )
    return min(max(_RUNS * period.total_seconds(), _DAY), 7 * _DAY)
