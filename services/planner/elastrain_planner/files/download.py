"""Fetches a text file over HTTP, within limits of size and time."""

import http.client
import time
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain.base.readers.text_file import decode_text
from elastrain.base.units import format_size

SILENCE_SECONDS = 15
TOTAL_SECONDS = 120


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def public_part(url: str) -> str:
    """Without a password or a signature, so that it can be shown."""
    scheme, rest = url.split("?")[0].split("://", 1)
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def download_text(url: str, max_bytes: int) -> str:
    shown = public_part(url)
    data, give_up_at = bytearray(), time.monotonic() + TOTAL_SECONDS
    try:
        if urlsplit(url).username:
            raise InvalidInputError(
                f"{shown}: a URL cannot hold a login. Download the file, and give its path."
            )
        with urllib.request.urlopen(url, timeout=SILENCE_SECONDS) as response:
            while piece := response.read1(1 << 16):
                data += piece
                if len(data) > max_bytes:
                    raise InvalidInputError(f"{shown} is larger than the limit of {format_size(max_bytes)}.")
                if time.monotonic() > give_up_at:
                    raise TimeoutError(f"it takes more than {TOTAL_SECONDS}s")
            if response.length:
                raise ConnectionError("the connection ended early")
    except urllib.error.HTTPError as error:
        kind = InvalidInputError if error.code < 500 else ElastrainError
        raise kind(f"{shown}: the server answers {error.code} {error.reason}.") from None
    except (ValueError, http.client.InvalidURL):
        raise InvalidInputError(f"{shown} is not a valid URL.") from None
    except (OSError, http.client.HTTPException) as error:
        raise ElastrainError(f"Cannot download {shown}: {getattr(error, 'reason', error)}.") from None
    return decode_text(bytes(data))
