"""What a search of the entries matches.

Each entry has "terms": its name, its description and its tasks, as one text in a normal spelling.
The store keeps that text beside the entry's row, and finds the rows whose terms contain a query's
"needles". So the server needs no rules for case or Unicode, and never has to parse an entry.
"""

import re
import unicodedata
from collections.abc import Iterable

from anchorbeat.model import canvas
from anchorbeat.model.masking import printable, without_passwords
from anchorbeat.store.codec import UNREADABLE, loads

_SPACES = re.compile(r"\s+")


def terms_of(name: str, description: str = "", tasks: Iterable[str] = ()) -> str:
    """Join the parts with control characters, which a normalized text never contains.

    Each task has a tab on both sides, so that a needle can ask for a whole task's name.
    """
    texts = f"{_spellings(name)}\n{_spellings(description)}" if description else _spellings(name)
    return "\t".join([texts, *map(_normalized, tasks), ""])


def terms_of_row(name: str, body: str) -> str:
    """Return the terms of a row that declare/stored.py wrote. A garbled row has only its name."""
    try:
        row = loads(body)
        is_format_1 = isinstance(row, dict)
        more = row if is_format_1 else row[5] if len(row) > 5 else {}
        tasks = [row["task"] if is_format_1 else row[1]]
        if more.get("canvas"):
            tasks += [step["task"] for step in canvas.tasks(more["canvas"])]
        return terms_of(name, more.get("policy", {}).get("description", ""), tasks)
    except UNREADABLE:
        return terms_of(name)


def needles_for(search: str, task: str) -> list[str]:
    """Return the texts that an entry's terms must all contain."""
    search = without_passwords(search)  # So that a name that is pasted whole finds its entry.
    return [each for each in (_normalized(search), task and f"\t{_normalized(task)}\t") if each]


def _spellings(text: str) -> str:
    """A page shows a tab in a name as \\t. People may type either that or a space."""
    text = without_passwords(text)
    if text.isprintable():
        return _normalized(text)
    return f"{_normalized(text)}\n{_normalized(printable(text))}"


def _normalized(text: str) -> str:
    """Give one spelling to texts that differ only in case, spacing or Unicode's normal form."""
    return printable(_SPACES.sub(" ", unicodedata.normalize("NFKC", text.casefold())))
