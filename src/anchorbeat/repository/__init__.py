"""The stored format, and the only code that calls a store."""

from anchorbeat.repository.repository import Repository
from anchorbeat.repository.transaction import Cache, Transaction, Writes

__all__ = ["Cache", "Repository", "Transaction", "Writes"]
