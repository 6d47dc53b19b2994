"""Export and import, from a file or from another scheduler."""
