"""The Schedule page. Importing this, as in flowerconfig.py, adds it to `celery flower`."""

from flower import command

from anchorbeat.flower.application import FlowerWithSchedule

# Flower has no plug-in interface, but its command reads the config file before using this name.
command.Flower = FlowerWithSchedule
