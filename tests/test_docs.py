"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

# A page's blocks share one namespace. Those that show tests are run as tests.
RUN_ITS_TESTS = """
for name, test in list(globals().items()):
    if name.startswith("test_"):
        test()
"""


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*filter(python_of, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(python_of(page) + RUN_ITS_TESTS)
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize("on_redis", [False, True])
def test_the_readme_gets_a_new_app_running(project, request, on_redis):
    source = python_of(ROOT / "README.md")
    if on_redis:
        source = source.replace("# On Redis:", "app =")
        source = source.replace("redis://localhost", request.getfixturevalue("redis_url"))
    (project.folder / "proj.py").write_text(source)
    worker = project.start("worker")
    project.start("beat", "-S", "anchorbeat.Scheduler")
    assert "last weekday of the month" in project.run("schedule", "list").stdout
    worker.wait_for_log("Syncing up to")
