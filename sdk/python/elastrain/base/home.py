"""ELASTRAIN_HOME: the client's login, and where a local cluster keeps its state."""

import contextlib
import json
import os
import stat
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from elastrain.base.errors import AuthenticationError, ElastrainError, UnavailableError

LOGIN_FORMAT = 1
HOMES_PLACE = "/var/tmp"


class Login(NamedTuple):
    address: str
    token: str


def home() -> Path:
    return Path(os.getenv("ELASTRAIN_HOME") or "~/.elastrain").expanduser().absolute()


def private_folder(path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ElastrainError(f"Cannot make {path}: {error.strerror}. Set ELASTRAIN_HOME elsewhere.") from None
    return path


def own_folder_in(shared: str) -> Path:
    """This account's private folder in a place where every account can write."""
    path = private_folder(Path(shared, f"elastrain-{os.geteuid()}"))
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise ElastrainError(f"{path} is not this account's own folder. Have it removed.")
    return path


def note_home() -> None:
    """Jobs have the account of a daemon that is not root, so it must hide all of that account's homes."""
    with contextlib.suppress(OSError, ElastrainError):
        if os.geteuid() != 0:
            (own_folder_in(HOMES_PLACE) / f"home-{zlib.crc32(bytes(home())):08x}").symlink_to(home())


def noted_homes() -> list[Path]:
    homes = []
    for link in own_folder_in(HOMES_PLACE).glob("home-*"):
        if os.path.exists(link):
            homes.append(link.resolve())
        else:
            link.unlink(missing_ok=True)
    return homes


def write_private(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace a file in one step, readable by its owner alone. If `durable`, it outlasts a power cut."""
    draft = private_folder(path.parent) / f".{path.name}.{os.getpid()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        if durable:
            os.fsync(file.fileno())
    draft.replace(path)


def save_login(login: Login) -> None:
    write_private(home() / "login.json", json.dumps({"format": LOGIN_FORMAT, **login._asdict()}))
    note_home()


def saved_login() -> Login | None:
    path = home() / "login.json"
    try:
        saved: dict[str, Any] = json.loads(path.read_bytes())
        if saved["format"] > LOGIN_FORMAT:
            raise ElastrainError(f"{path} was written by a newer Elastrain. Upgrade, or log in again.")
        return Login(str(saved["address"]), str(saved["token"]))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        raise ElastrainError(f"{path} cannot be read. Delete it, and log in again.") from None


def is_configured() -> bool:
    return bool(os.getenv("ELASTRAIN_ADDRESS")) or saved_login() is not None


def find_login(address: str | None = None, token: str | None = None) -> Login:
    """Arguments come first, then ELASTRAIN_ADDRESS and ELASTRAIN_TOKEN, then the saved login."""
    address = address or os.getenv("ELASTRAIN_ADDRESS")
    token = os.getenv("ELASTRAIN_TOKEN") if token is None else token
    if not address or token is None:
        saved = saved_login()
        if saved is None and not address:
            raise UnavailableError(
                "No cluster is configured. Start one with `elastrain up --detach`, or use `elastrain login`."
            )
        if saved is None or (address and not _same_address(address, saved.address)):
            # A saved token must never go to a server other than its own.
            raise AuthenticationError(f"There is no token for {address}. Set ELASTRAIN_TOKEN.")
        return Login(saved.address, saved.token if token is None else token.strip())
    return Login(address, token.strip())


def _same_address(one: str, other: str) -> bool:
    return one.replace("localhost:", "127.0.0.1:") == other.replace("localhost:", "127.0.0.1:")
