"""How `make docs` turns the Markdown pages into a site.

The pages hold no Sphinx markup, so that they read well in the repository too. The README is the
front page, and the site's navigation is made from the list under its "Manual" heading.
"""

import re
from importlib.metadata import version as installed_version

project = "anchorbeat"
release = installed_version("celery-anchorbeat")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/**", "example_*/README.md"]

# Headings get the anchors that Git hosts give them, so that one link works in both places.
myst_heading_anchors = 4
# Docstrings mark code as Markdown does, with single backticks.
default_role = "code"
highlight_language = "text"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 90

html_theme = "furo"
html_title = f"anchorbeat {release}"
html_show_copyright = html_copy_source = False


def add_navigation(app, page, source):
    """Make a section of the sidebar from each "- **Caption:** links" item in the README."""
    if page != root_doc:
        return
    manual = source[0].partition("\n## Manual\n")[2]
    for caption, links in re.findall(r"^- \*\*(.*?):\*\*(.*?)(?=^- |^$|\Z)", manual, re.M | re.S):
        pages = "\n".join(re.findall(r"\]\(([^)#]+)\.(?:md|rst)\)", links))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_navigation)
