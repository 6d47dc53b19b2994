"""The subcommands of `celery schedule`: thin views over `Schedule`."""

from anchorbeat.cli import changing, files, flower, reading, sending, watching

COMMANDS = [
    reading.list_,
    reading.show,
    reading.next_,
    reading.history,
    watching.status,
    watching.check,
    changing.add,
    changing.remove,
    changing.pause,
    changing.resume,
    sending.run,
    sending.backfill,
    sending.tick,
    files.export,
    files.import_,
    flower.flower,
]
