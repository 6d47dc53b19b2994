"""Where the state is kept. `open_store` picks the store; `base` says what every store does."""

from anchorbeat.stores.base import Applied, Change, Due, Row, Store, Table
from anchorbeat.stores.opening import open_store

__all__ = ["Applied", "Change", "Due", "Row", "Store", "Table", "open_store"]
