"""What Flower's page and Django's admin share, so that they cannot drift apart."""
