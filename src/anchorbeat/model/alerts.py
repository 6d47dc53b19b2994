"""The log, and the problems that are logged once however long they last."""

import logging

logger = logging.getLogger("anchorbeat")


class Alerts:
    """What is wrong at present. Each subject is logged once when it goes wrong, once when over."""

    def __init__(self) -> None:
        self.current: dict[str, str] = {}

    def report(self, subject: str, message: str, level: int = logging.ERROR) -> None:
        if subject not in self.current:
            logger.log(level, "%s", message, extra={"event": "trouble", "subject": subject})
        self.current[subject] = message

    def clear(self, subject: str) -> None:
        if self.current.pop(subject, None) is not None:
            extra = {"event": "recovered", "subject": subject}
            logger.warning("Back to normal: %s.", subject, extra=extra)
