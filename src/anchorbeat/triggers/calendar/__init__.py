"""Runs that are chosen by day and time of day: RFC 5545 rules, and phrases that mean one."""
