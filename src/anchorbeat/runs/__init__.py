"""The worker's decisions: which messages may start, and what is recorded of them."""
