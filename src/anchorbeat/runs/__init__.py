"""The worker's decisions: which messages may start, and what is recorded of them."""

from anchorbeat.runs.delivery import Delivery, Ending, Verdict
from anchorbeat.runs.gate import Gate

__all__ = ["Delivery", "Ending", "Gate", "Verdict"]
