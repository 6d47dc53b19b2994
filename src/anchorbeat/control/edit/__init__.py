"""Changes to a schedule: stored entries, pauses and holds."""
