"""A file whose time shows that this beat's loop is turning, whatever the servers are doing."""

from pathlib import Path

from anchorbeat.errors import InvalidSetting
from anchorbeat.model.alerts import Alerts


class LivenessFile:
    def __init__(self, path: str) -> None:
        self._path, self._alerts = Path(path).absolute(), Alerts()

    def refresh(self) -> None:
        try:
            self.touch()
        except InvalidSetting as error:  # A full disk is no reason to stop sending.
            self._alerts.report("the liveness file", str(error))
        else:
            self._alerts.clear("the liveness file")

    def touch(self) -> None:
        try:
            if self._path.is_dir():
                raise IsADirectoryError(0, "It is a folder")
            self._path.touch()
        except OSError as error:
            raise InvalidSetting(
                f"anchorbeat_liveness_file, {str(self._path)!r}, cannot be written "
                f"({error.strerror}). Give a file in a folder that exists and that beat may "
                "write to."
            ) from None
