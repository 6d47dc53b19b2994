"""The subcommands of `celery schedule`: thin views over `Schedule`."""

from anchorbeat.cli import changing, files, flower, pausing, reading, sending, watching

COMMANDS = [
    reading.list_,
    reading.show,
    reading.next_,
    reading.history,
    watching.status,
    watching.counts,
    watching.check,
    changing.add,
    changing.update,
    changing.remove,
    pausing.pause,
    pausing.resume,
    pausing.hold,
    pausing.release,
    pausing.cancel,
    sending.run,
    sending.rerun,
    sending.backfill,
    sending.tick,
    files.export,
    files.import_,
    files.sync,
    flower.flower,
]
