"""Where the state is kept. `open_store` picks the store; `base` says what every store does."""

from anchorbeat.stores.base import Change, LogPage, Store, Swap
from anchorbeat.stores.opening import open_store

__all__ = ["Change", "LogPage", "Store", "Swap", "open_store"]
