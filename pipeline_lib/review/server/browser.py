"""Opens the review app in the user's browser."""

import html
import os
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

REDIRECT_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0;url={url}">
<title>wordsight review</title>
<a href="{url}">Open wordsight review</a>
"""


def has_browser() -> bool:
    """Return False on Linux without a desktop, where Python would start a text browser in the terminal."""
    if sys.platform != "linux":
        return True
    return any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))


@contextmanager
def open_browser(url: str) -> Iterator[None]:
    """Open `url` through a private redirect file, which exists until the context exits.

    The URL holds the token, and every user of the computer can read a process's arguments.
    """
    with tempfile.TemporaryDirectory(prefix="wordsight-review-", dir=_get_redirect_parent()) as directory:
        redirect_path = Path(directory) / "open.html"
        redirect_path.write_text(REDIRECT_PAGE.format(url=html.escape(url)), encoding="utf-8")
        threading.Thread(target=webbrowser.open, args=[redirect_path.as_uri()], daemon=True).start()
        yield


def _get_redirect_parent() -> Path | None:
    """A browser installed as a snap can read neither the system's /tmp nor hidden directories."""
    if (Path.home() / "snap").is_dir() and os.access(Path.home(), os.W_OK):
        return Path.home()
    return None
