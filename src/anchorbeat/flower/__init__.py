"""The Schedule page. Importing this, as in flowerconfig.py, adds it to `celery flower`."""

from flower import VERSION, __version__, command

from anchorbeat.flower.application import FlowerWithSchedule

# The page relies on that release's style sheet, read-only mode and XSRF checks.
if VERSION < (2, 2):
    raise ImportError(f"The Schedule page needs Flower 2.2 or later, and this is {__version__}")

# Flower has no plug-in interface, but its command reads the config file before using this name.
command.Flower = FlowerWithSchedule
