"""A small multi-tenant shop, to show anchorbeat at work."""
