"""The stored format, and the only code that calls a store."""

from anchorbeat.store.drivers.base import END_OF_TIME, Search
from anchorbeat.store.repository import Cache, Repository, Transaction, Writes

__all__ = ["END_OF_TIME", "Cache", "Repository", "Search", "Transaction", "Writes"]
