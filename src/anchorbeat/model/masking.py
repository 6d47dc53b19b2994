"""Keeping secrets and control characters out of whatever is shown or logged."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# A URL up to where its password starts. A host with a port and a path looks much the same, as in
# https://example.com:8443/users/@bob, and is passed over. A host is told from a user by its dot.
_BEFORE_PASSWORD = re.compile(
    r"://(?!(?:[\w-]++\.[\w.-]++|\[[\da-fA-F:.]++\]|localhost):\d{1,5}[/?#])[^\s:/]*+:"
)
_WORD = re.compile(r"\S+")
# Each part of a call, and the option of Celery's that gives the text to show in its place.
MASKS = {"args": "argsrepr", "kwargs": "kwargsrepr"}


def without_passwords(text: str, secrets: Iterable[object] = ()) -> str:
    """Mask the password of every URL, and these secrets wherever they stand."""
    for secret in filter(None, secrets):
        text = text.replace(str(secret), "***")
    return _WORD.sub(_masked_word, text) if "@" in text and "://" in text else text


def with_masked_signatures(value: Any) -> Any:
    """Return options or arguments in which each signature, such as a `link`, obeys its masks."""
    if type(value) in (list, tuple):
        return type(value)(map(with_masked_signatures, value))
    if not isinstance(value, dict):
        return value
    masked = {key: with_masked_signatures(item) for key, item in value.items()}
    if "task" in value and isinstance(options := value.get("options"), Mapping):
        masked |= {part: options[mask] for part, mask in MASKS.items() if mask in options}
    return value if masked == value else masked


def printable(text: str) -> str:
    """Spell out, as Python does, each character that a screen would act on or not show."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _masked_word(word: re.Match[str]) -> str:
    """People forget to percent-encode / and @ in a password, so it is taken to end at the last @.

    A single pattern for the whole URL would look for that @ again from each "://", which takes
    seconds on a long argument.
    """
    before, at, after = word[0].rpartition("@")
    url = _BEFORE_PASSWORD.search(before)
    return f"{before[: url.end()]}***{at}{after}" if url else word[0]
