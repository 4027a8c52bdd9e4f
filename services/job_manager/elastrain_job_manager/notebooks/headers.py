"""Which headers pass between a browser and a notebook, whose server is the job's code."""

from collections.abc import Iterable, Mapping

_OF_ONE_CONNECTION = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
# The host's cookies are also those of whatever else it serves. The origin has been checked here.
_NOT_FOR_THE_JOB = {*_OF_ONE_CONNECTION, "cookie", "authorization", "proxy-authorization", "origin"}
# Any other could outlast the page, or reach past it: Set-Cookie, Clear-Site-Data, Alt-Svc and the like.
_FOR_THE_BROWSER = {
    "accept-ranges", "cache-control", "content-disposition", "content-encoding", "content-length",
    "content-range", "content-security-policy", "content-type", "etag", "expires", "last-modified",
    "location", "vary",
}  # fmt: skip

ALWAYS = {
    "Server": "Elastrain",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",  # a notebook's path is a secret, also from other notebooks
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",
}


def for_the_job(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [
        (name, value)
        for name, value in headers
        if name.lower() not in _NOT_FOR_THE_JOB and not name.lower().startswith("sec-websocket-")
    ]


def for_the_browser(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() in _FOR_THE_BROWSER]


def is_from_another_origin(method: str, headers: Mapping[str, str]) -> bool:
    """But for a link that is followed. The dashboard's port is another origin too."""
    if site := headers.get("Sec-Fetch-Site"):
        is_a_link = method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        return site not in ("same-origin", "none") and not is_a_link
    origin = headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != headers.get("Host")
