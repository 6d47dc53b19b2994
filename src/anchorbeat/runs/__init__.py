"""The worker's decisions: which messages may start, and what is recorded of them."""

from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Delivery, Ending, Verdict

__all__ = ["Delivery", "Ending", "Gate", "Verdict"]
