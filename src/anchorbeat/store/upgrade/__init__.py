"""Converting what an earlier release has stored. Nothing else knows the earlier formats."""

from anchorbeat.store.upgrade.conversion import ensure_current
from anchorbeat.store.upgrade.format1 import ran_in_format_1

__all__ = ["ensure_current", "ran_in_format_1"]
