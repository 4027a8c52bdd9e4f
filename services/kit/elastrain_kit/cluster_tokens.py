"""The three tokens that a cluster starts with: from the environment, or else from files in its folder."""

import os
import secrets
from pathlib import Path
from typing import NamedTuple

from elastrain.base.errors import InvalidInputError
from elastrain.base.home import write_private
from elastrain.base.rpc import tls

MIN_TOKEN_CHARACTERS = 16


class ClusterTokens(NamedTuple):
    admin: str
    join: str
    service: str


def new_token() -> str:
    return secrets.token_hex(24)


def find_token(folder: Path, kind: str) -> str | None:
    variable = f"ELASTRAIN_{kind.upper()}_TOKEN"
    if token := os.getenv(variable, "").strip():
        if len(tls.secret_of(token)) < MIN_TOKEN_CHARACTERS:
            raise InvalidInputError(f"{variable} must have at least {MIN_TOKEN_CHARACTERS} characters.")
        return token
    path = folder / f"{kind}-token"
    return path.read_text().strip() if path.exists() else None


def kept_secret(path: Path) -> str:
    """The secret in this file, which is made on first use."""
    if not path.exists():
        write_private(path, new_token() + "\n")
    return path.read_text().strip()


def ensure_tokens(folder: Path) -> ClusterTokens:
    """Pinned to the authority of this process's certificate, if it has one."""
    tokens = []
    for kind in ClusterTokens._fields:
        path = folder / f"{kind}-token"
        found = find_token(folder, kind) or kept_secret(path)
        tokens.append(tls.pinned(found, tls.own_authority()))
        if path.exists() and path.read_text().strip() == found != tokens[-1]:
            write_private(path, tokens[-1] + "\n")
    if len(set(tokens)) < len(tokens):
        raise InvalidInputError("The admin, join and service tokens must differ from each other.")
    return ClusterTokens(*tokens)
