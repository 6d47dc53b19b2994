"""A file whose time shows that this beat's loop is turning, whatever the servers are doing."""

from pathlib import Path

from anchorbeat.errors import InvalidSetting
from anchorbeat.model.alerts import Alerts


def touch(path: Path) -> None:
    try:
        path.open("a").close()  # Unlike `touch`, this fails if the path is a folder.
        path.touch()
    except OSError as error:
        raise InvalidSetting(
            f"anchorbeat_liveness_file, {str(path)!r}, cannot be written ({error.strerror}). "
            "Give a file in a folder that exists and that beat may write to."
        ) from None


def refresh(path: Path, alerts: Alerts) -> None:
    """As `touch`, but only report a failure: a full disk is no reason to stop sending."""
    try:
        touch(path)
    except InvalidSetting as error:
        alerts.report("the liveness file", str(error))
    else:
        alerts.clear("the liveness file")
