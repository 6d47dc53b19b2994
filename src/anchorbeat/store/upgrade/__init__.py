"""From format 1, and beside processes that still use it. Nothing else knows that format."""

from anchorbeat.store.upgrade.claims import claimed, has_old_workers, one_off_since
from anchorbeat.store.upgrade.conversion import ensure_current, tidy
from anchorbeat.store.upgrade.flights import end_unreported
from anchorbeat.store.upgrade.worker import OldRules

__all__ = [
    "OldRules",
    "claimed",
    "end_unreported",
    "ensure_current",
    "has_old_workers",
    "one_off_since",
    "tidy",
]
