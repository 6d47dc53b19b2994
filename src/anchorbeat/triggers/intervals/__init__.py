"""Lengths of time, and runs at equal distances."""
