"""From format 1, and beside processes that still use it. Nothing else knows that format."""

from anchorbeat.repository.upgrade.claims import claimed, has_old_workers, one_off_since
from anchorbeat.repository.upgrade.conversion import ensure_current, tidy
from anchorbeat.repository.upgrade.flights import end_unreported
from anchorbeat.repository.upgrade.worker import OldRules

__all__ = [
    "OldRules",
    "claimed",
    "end_unreported",
    "ensure_current",
    "has_old_workers",
    "one_off_since",
    "tidy",
]
