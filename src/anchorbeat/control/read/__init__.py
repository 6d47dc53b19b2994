"""Questions about a schedule: its entries, their health, and what will run next."""
