"""Benchmarks of real processes and servers. Run them with `make bench`, on an idle machine."""
