"""Support for web frameworks."""
