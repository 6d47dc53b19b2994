"""The shop's tenants, and what is done for them on a schedule."""
