"""The stored format, and the only code that calls a store."""

from anchorbeat.repository.repository import Repository
from anchorbeat.repository.transaction import Cache, Transaction, Writes
from anchorbeat.stores.base import END_OF_TIME

__all__ = ["END_OF_TIME", "Cache", "Repository", "Transaction", "Writes"]
