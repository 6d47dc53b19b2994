"""Where the state is kept. `base` says what every store does."""

from anchorbeat.stores.base import Change, LogPage, Store, Swap

__all__ = ["Change", "LogPage", "Store", "Swap"]
