"""What the calls that change a schedule answer with."""

from typing import Literal

# "expired" is a one-off whose time is so long past that it may have run and been forgotten.
Effect = Literal["added", "updated", "unchanged", "expired", "removed"]
