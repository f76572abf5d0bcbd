"""MkDocs hooks that let the same links work in the repository and on the site.

The README becomes the front page, and a file outside docs/ that a page links to is copied in as plain text.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
_LINKED_FILE = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for page in files.documentation_pages():
        for link in _LINKED_FILE.findall(page.content_string):
            path = _in_repository(link, page)
            if (ROOT / path).is_file() and _on_site(path) not in files.src_uris:
                files.append(File.generated(config, _on_site(path), abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown, page, **_):
    def moved(link):
        path = _in_repository(link[0], page.file)
        # A link that misses in the repository must miss on the site too, although the README has moved.
        return _on_site(path) if (ROOT / path).is_file() else f"missing/{path}"

    return _LINKED_FILE.sub(moved, markdown)


def _in_repository(link, page):
    return posixpath.normpath(link if page.src_uri == "index.md" else f"docs/{link}")


def _on_site(path):
    if path == "README.md":
        return "index.md"
    return path.removeprefix("docs/") if path.startswith("docs/") else f"source/{path}.txt"
