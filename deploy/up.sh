#!/bin/sh
# Builds the image, makes the secrets, and starts the Compose stack. It needs only Docker, or ENGINE=podman.
#   deploy/up.sh [--gpu] [--host NAME]...
set -eu
cd "$(dirname "$0")"
engine=${ENGINE:-docker}
files="--file compose.yaml"
for word; do
  shift
  if [ "$word" = --gpu ]; then files="$files --file compose.gpu.yaml"; else set -- "$@" "$word"; fi
done
"$engine" compose version >/dev/null || { echo "error: this needs \`$engine compose\`." >&2; exit 1; }

"$engine" build --file Dockerfile --tag elastrain ..

# In the image, so that this machine needs no Python. The files travel through pipes, and so stay this account's.
umask 077
made=$(mktemp -d secrets.XXXXXX)
trap 'rm -rf "$made"' EXIT
# shellcheck disable=SC2046
tar -cf - make_secrets.py $(ls -d .env secrets 2>/dev/null) |
  "$engine" run --rm --interactive --network none --log-driver none --entrypoint sh elastrain -c \
    'tar -xpf - && python make_secrets.py "$@" >/dev/null && tar -cf - .env secrets' sh "$@" >"$made/all.tar"
tar -xpf "$made/all.tar" --no-same-owner

# shellcheck disable=SC2086
"$engine" compose $files up --build --wait

host=$(sed -n 's/^PUBLISH_ON=//p' .env)
cat <<END

The cluster is up. Keep a copy of deploy/.env and deploy/secrets, apart from the backups.
  Log in      pip install ./sdk/python
              sed -n 's/^ELASTRAIN_ADMIN_TOKEN=//p' deploy/.env | elastrain login ${host:-127.0.0.1}:7410
  Dashboard   https://${host:-127.0.0.1}:7414
  Traces      http://127.0.0.1:16686
  Stop it     $engine compose --file deploy/compose.yaml down
END
