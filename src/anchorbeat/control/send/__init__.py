"""Runs that a person asks for, which leave from the caller's process and not from beat."""
