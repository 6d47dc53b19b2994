"""Scheduling decisions as pure data and functions: no clock, no I/O, no Celery."""
