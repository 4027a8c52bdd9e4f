#!/usr/bin/env bash
# Generates the TypeScript and Go SDKs from protos/, or with --check fails if they are stale.
# The check compares digests, so it needs no generator, and does not depend on a generator's version.
set -euo pipefail
cd "$(dirname "$0")/.."
record=sdk/generated.sha256

digests() {
  find protos sdk/buf.gen.yaml sdk/go/gen sdk/typescript/src/gen -type f \
    \( -name '*.proto' -o -name '*.yaml' -o -name '*.go' -o -name '*.ts' \) |
    LC_ALL=C sort | xargs $(command -v sha256sum || echo shasum -a 256)
}

case "${1:-}" in
--check)
  stale=$({ digests; cat "$record"; } | sort | uniq -u | awk '{print $2}' | sort -u | xargs)
  [ -z "$stale" ] || { echo "The SDKs are stale, for changes in: $stale. Run $0." >&2; exit 1; }
  ;;
"")
  export PATH="$PWD/.venv/bin:$PWD/.tools/bin:$PATH"
  if ! command -v protoc-gen-go-grpc >/dev/null || [ ! -d sdk/typescript/node_modules ]; then
    scripts/fetch_client_tools.sh
  fi
  buf generate --template sdk/buf.gen.yaml
  for module in sdk/typescript/src/gen/elastrain/v1/*_pb.ts; do
    echo "export * from \"./elastrain/v1/$(basename "$module" .ts).js\";"
  done | LC_ALL=C sort >sdk/typescript/src/gen/index.ts
  digests >"$record"
  ;;
*)
  echo "Usage: $0 [--check]" >&2
  exit 2
  ;;
esac
