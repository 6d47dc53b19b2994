"""The Schedule page. Importing this, as in flowerconfig.py, adds it to `celery flower`."""

from flower import VERSION, __version__, command

from anchorbeat.flower.application import FlowerWithSchedule

# Earlier releases have no rule for changes without a login, which the page follows.
if VERSION < (2, 0):
    raise ImportError(f"The Schedule page needs Flower 2.0 or later, and this is {__version__}")

# Flower has no plug-in interface, but its command reads the config file before using this name.
command.Flower = FlowerWithSchedule
