"""Which signing key, tokens and certificates a restored cluster gets, and where the certificates go."""

import os
import shutil
from pathlib import Path

from elastrain.base.errors import ConflictError
from elastrain.base.home import write_private
from elastrain.base.rpc import tls
from elastrain_job_manager.backup.archive import SEALED, SIGNING_KEY, TOKENS
from elastrain_job_manager.store.secrets_key import Keyring, MissingKeyError
from elastrain_kit.cluster_tokens import kept_secret


def open_credentials(staging: Path, keyring: Keyring) -> list[str]:
    """Returns the names of those that no key opens, which are left out."""
    lacking = []
    for path in sorted([*staging.glob(f"*{SEALED}"), *staging.glob(f"tls/*{SEALED}")]):
        try:
            write_private(path.with_suffix(""), keyring.open(path.read_bytes()).decode())
        except MissingKeyError:
            lacking.append(path.with_suffix("").relative_to(staging).as_posix())
        path.unlink()
    if (staging / "tls").exists() and not any((staging / "tls").iterdir()):
        (staging / "tls").rmdir()
    return lacking


def keep_present_credentials(folder: Path, staging: Path, *, same_cluster: bool) -> None:
    """Those that the backup lacks, and the same cluster's tokens, which may have replaced leaked ones."""
    for name in TOKENS if same_cluster else ():
        (staging / name).unlink(missing_ok=True)
    for name in (SIGNING_KEY, *TOKENS):
        if (folder / name).is_file() and not (staging / name).exists():
            write_private(staging / name, (folder / name).read_text(errors="replace"))
    if same_cluster and (folder / "tls").is_dir() and not (staging / "tls").exists():
        _install(_certificates_in(folder / "tls"), staging / "tls")
    kept_secret(staging / SIGNING_KEY)


def certificates_for(tls_folder: Path, folder: Path, staging: Path) -> dict[str, str]:
    """Takes them out of the staged files, since a job manager with --tls-dir would not look there."""
    restored, present = _certificates_in(staging / "tls"), _certificates_in(tls_folder)
    shutil.rmtree(staging / "tls", ignore_errors=True)
    is_same_authority = present.get(tls.AUTHORITY_FILE) == restored.get(tls.AUTHORITY_FILE)
    if not restored or (is_same_authority and {tls.CERTIFICATE_FILE, tls.KEY_FILE} <= present.keys()):
        return {}
    if not os.access(next(path for path in (tls_folder, *tls_folder.parents) if path.exists()), os.W_OK):
        _install(restored, copy := folder / "certificates-of-backup")
        raise ConflictError(
            f"The backup's tokens trust another authority than that in {tls_folder}, which cannot be "
            f"written. Put the files of {copy} there, and restore again. With deploy/, they go into "
            "secrets/authority, and make_secrets.py passes them on. Nothing else was changed."
        )
    return restored


def replace_certificates(tls_folder: Path, certificates: dict[str, str], aside: Path) -> None:
    _install(present := _certificates_in(tls_folder), aside)
    for name in sorted(present, key=lambda name: name != tls.AUTHORITY_FILE):
        (tls_folder / name).unlink()
    _install(certificates, tls_folder)


def _certificates_in(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text(errors="replace") for path in folder.glob("*.pem") if path.is_file()}


def _install(certificates: dict[str, str], folder: Path) -> None:
    """The authority comes last, so a folder that has it has the rest."""
    for name in sorted(certificates, key=lambda name: name == tls.AUTHORITY_FILE):
        write_private(folder / name, certificates[name])
