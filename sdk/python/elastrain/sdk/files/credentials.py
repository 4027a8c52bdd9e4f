"""Which files hold keys and passwords, and so go to a cluster only when the user names them."""

import os
import re
from pathlib import Path

_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".kaggle", ".elastrain"}
_FILES = re.compile(
    r".*\.env|\.env[._-].*|\.env~|\.envrc|[._]netrc|\.pypirc|\.npmrc|\.pgpass|\.git-credentials|\.s3cfg"
    r"|kaggle\.json|application_default_credentials\.json"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(p12|pfx|ppk|jks|keystore)",
    re.IGNORECASE,
)
_TEMPLATES = re.compile(r"\.env[._-](.*\.)?(example|sample|template|dist)|(example|sample|template)\.env")
# The key's body must follow, on the next line or after JSON's `\n`: code that only names the heading is none.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+"
    rb"(?:[A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)"
    rb"|AGE-SECRET-KEY-1[A-Z0-9]{50}"
)
_LARGEST_KEY_FILE_BYTES = 256 * 1024


def is_credential(path: Path, is_folder: bool) -> bool:
    if is_folder:
        return path.name in _FOLDERS
    if _FILES.fullmatch(path.name) and not _TEMPLATES.fullmatch(path.name):
        return True
    if not os.path.isfile(path) or not 0 < path.stat().st_size <= _LARGEST_KEY_FILE_BYTES:
        return False
    content = path.read_bytes()
    return (b"PRIVATE KEY" in content or b"AGE-SECRET" in content) and bool(_PRIVATE_KEY.search(content))
