"""Runs that are chosen by day and time of day: calendar phrases and RFC 5545 rules."""
