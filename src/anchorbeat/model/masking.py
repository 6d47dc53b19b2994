"""Keeping passwords out of whatever is shown, logged or stored."""

import re
from collections.abc import Iterable

_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*@")


def without_passwords(text: str, secrets: Iterable[object] = ()) -> str:
    """Mask the password of every URL, and these secrets wherever they stand."""
    for secret in filter(None, secrets):
        text = text.replace(str(secret), "***")
    return _PASSWORD.sub(r"\1***@", text) if "@" in text else text
