"""Makes a deployment's passwords, tokens and certificates, in .env and secrets/. What exists is kept.

python deploy/make_secrets.py [--host NAME]...
"""

import argparse
import sys
from pathlib import Path

from elastrain import ElastrainError
from elastrain.base.home import private_folder, write_private
from elastrain.base.rpc import tls
from elastrain_kit.certificates import ensure_certificates, issue_for_services
from elastrain_kit.cluster_tokens import new_token

TOKENS = ("ELASTRAIN_ADMIN_TOKEN", "ELASTRAIN_JOIN_TOKEN", "ELASTRAIN_SERVICE_TOKEN")
PASSWORDS = ("NATS_TOKEN", "POSTGRES_PASSWORD", "ELASTRAIN_SECRETS_KEY")
NATS_PORT_UNDER_SYSTEMD = 7415  # a distribution's own nats-server has 4222


def make_secrets(folder: Path, hosts: list[str]) -> None:
    secrets, env_file = private_folder(folder / "secrets"), folder / ".env"
    secrets.chmod(0o700)
    identity = ensure_certificates(secrets / "authority", hosts)
    authority = identity.read(tls.AUTHORITY_FILE)

    lines = env_file.read_text().splitlines() if env_file.exists() else []
    values = {name: value for name, _, value in (line.partition("=") for line in lines)}
    # A letter comes first, or NATS would try to read the password as a number.
    made = {name: values.get(name) or f"p{new_token()}" for name in PASSWORDS}
    made |= {name: tls.pinned(values.get(name) or new_token(), authority) for name in TOKENS}
    write_private(env_file, as_lines(made, [line for line in lines if line.partition("=")[0] not in made]))

    # Only the job manager gets the authority's key, with which it renews the certificate that browsers see.
    issue_for_services(identity.folder, secrets / "tls")
    for path in [*identity.folder.glob("*.pem"), *secrets.glob("tls/*.pem")]:
        write_for_a_container(path, path.read_text())
    write_for_a_container(secrets / "prometheus" / tls.AUTHORITY_FILE, authority.decode())
    write_for_a_container(secrets / "prometheus" / "token", tls.secret_of(made["ELASTRAIN_SERVICE_TOKEN"]))

    # For systemd, whose files cannot refer to a variable.
    head = {name: made[name] for name in (*TOKENS, "NATS_TOKEN", "ELASTRAIN_SECRETS_KEY")}
    head["ELASTRAIN_NATS_URL"] = f"tls://{made['NATS_TOKEN']}@127.0.0.1:{NATS_PORT_UNDER_SYSTEMD}"
    write_private(secrets / "head.env", as_lines(head, []))
    node = {"ELASTRAIN_ADDRESS": f"{hosts[0] if hosts else '127.0.0.1'}:7410"}
    write_private(secrets / "node.env", as_lines(node | {TOKENS[1]: made[TOKENS[1]]}, []))


def as_lines(values: dict[str, str], others: list[str]) -> str:
    return "".join(f"{line}\n" for line in [*map("=".join, values.items()), *others])


def write_for_a_container(path: Path, text: str) -> None:
    """Each image has an account of its own. On this machine, the folder above keeps others out."""
    write_private(path, text)
    path.chmod(0o644)
    path.parent.chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", action="append", default=[], help="the job manager's name or address")
    folder = Path(__file__).parent
    try:
        make_secrets(folder, parser.parse_args().host)
    except (ElastrainError, OSError) as error:
        sys.exit(f"error: {error}")
    print(
        f"The secrets are in {folder / '.env'} and {folder / 'secrets'}. Keep a copy, apart from the backups."
    )


if __name__ == "__main__":
    main()
