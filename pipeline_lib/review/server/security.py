"""Access control for the review app, which listens on the loopback address only.

Other users of the computer can connect to that address, so every request for data needs the session's token.
It is never put in a cookie, which the browser would also send to every other port of the host.

Other websites can make the user's browser send requests there, and can read the responses after DNS
rebinding. So the Host and Origin headers must be the app's own too.
"""

import re
import secrets

from flask import Response, abort, request

LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # any port, which an SSH tunnel may change
RESPONSE_HEADERS = {
    "Cache-Control": "no-store",  # keeps private images out of the browser's disk cache
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
PUBLIC_ENDPOINTS = ("get_index_page", "static")  # the app's code, which holds no user data


def generate_token() -> str:
    return secrets.token_hex(24)


def require_token(expected_token: str) -> None:
    """Abort the current request unless its `token` query parameter equals `expected_token`."""
    if request.endpoint in PUBLIC_ENDPOINTS:
        return
    if not secrets.compare_digest(request.args.get("token", "").encode(), expected_token.encode()):
        abort(
            403,
            "The token in this tab's URL is missing or belongs to an earlier run. "
            "Open the URL that wordsight review printed in the terminal. Your earlier answers are saved.",
        )


def reject_cross_origin_request() -> None:
    host = request.headers.get("Host", "")
    if not LOOPBACK_HOST.fullmatch(host):
        abort(403, "The Host header must be 127.0.0.1 or localhost.")
    own_origin = f"http://{host}"
    # Image requests have no Origin header, so Sec-Fetch-Site is checked as well.
    is_same_site = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
    # A navigation, such as the redirect file's, reveals nothing to the page that started it.
    is_navigation = (
        request.method == "GET"
        and request.path == "/"
        and request.headers.get("Sec-Fetch-Dest") == "document"
    )
    if request.headers.get("Origin", own_origin) != own_origin or not (is_same_site or is_navigation):
        abort(403, "Cross-origin requests are not allowed.")
    if request.method == "POST" and not request.is_json:  # an HTML form cannot send JSON
        abort(415, "The Content-Type must be application/json.")


def add_security_headers(response: Response) -> Response:
    response.headers.update(RESPONSE_HEADERS)
    return response
