"""An endpoint's API key: reading it from the environment and redacting it from messages."""

import html
import os
import re
from urllib.parse import unquote

from pipeline_lib.errors import InputError

MIN_REDACTED_LENGTH = 8  # substrings of the key with this length or more are redacted


def read_api_key(variable: str | None) -> str:
    """Return the value of the environment variable `variable`, or "" if `variable` is None.

    Errors do not name the variable, because users may paste the key itself into `api_key_env`.
    """
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not key:
        raise InputError("the environment variable that api_key_env names is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError("the API key in api_key_env contains a non-printable or non-ASCII character")
    return key


def redact_api_key(text: str, key: str) -> str:
    """Replace `key` in `text`. A server may echo it in part, or escaped for JSON, HTML or a URL."""
    if not key:
        return text
    text = re.sub(r"\\+u00([0-7][0-9a-fA-F])", lambda code: chr(int(code[1], 16)), text.replace(key, "[key]"))
    text = unquote(html.unescape(re.sub(r"\\+(?=[/\"'])", "", text))).replace(key, "[key]")
    substrings = (
        re.escape(key[i : i + MIN_REDACTED_LENGTH]) for i in range(max(1, len(key) - MIN_REDACTED_LENGTH + 1))
    )
    return re.sub(rf"(?:{'|'.join(substrings)})[\w/+=.~-]*", "[key]", text)
