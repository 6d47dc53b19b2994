"""Where the state is kept. `base` says what every store does."""
