"""Reading code and commands out of the manual, so that the tests run what readers see."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def commands_of(page):
    """Return what follows `celery -A APP` in each command that is shown without its output."""
    lines = re.findall(r"^celery -A \w+ (.*)", page.read_text(), re.M)
    return [shlex.split(line) for line in lines]


def transcripts_of(page):
    """Return each command that follows a prompt, with the output that is shown under it."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", page.read_text(), re.M)


def looks_like(output, shown):
    """Compare all but times, numbers and spacing. A line of "..." stands for any lines."""

    def shape(text):
        text = re.sub(r"\w{3} (\d{4}-)", r"\1", text)
        text = re.sub(r"\bin \d+ \w+|\d+ \w+ ago|\bnow\b", "0", text)
        return " ".join(re.sub(r"\d[\d:-]*", "0", text).split())

    parts = re.split(r"^ *\.\.\.\n", shown, flags=re.M)
    return re.search(".*".join(re.escape(shape(part)) for part in parts), shape(output))
