"""Zones, what their clocks show, and times as people write them."""
