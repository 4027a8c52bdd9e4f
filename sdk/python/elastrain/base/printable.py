"""Users' text, made safe to print."""

import os
import re
import sys

# Controls, marks that turn the direction of text or take no room, and bytes that were not UTF-8.
# Joiners stay: Persian and emoji are written with them.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u180e\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f"
    r"\ud800-\udfff\ufeff\ufff9-\ufffb\U000e0000-\U000e007f]"
)


def plain(text: str) -> str:
    """Text that cannot steer a terminal, or pass for other text."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1].replace("\\udc", "\\x"), text)


def say(message: str) -> None:
    """On stderr."""
    try:
        print(plain(message), file=sys.stderr, flush=True)
    except OSError:  # the terminal or the pipe is gone, and the command may still have files to save
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
