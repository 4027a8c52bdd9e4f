# Read by scripts/generate_sdks.sh, from the repository's root.
version: v2
clean: true
inputs:
  - directory: protos
    # These take only the tokens of nodes, workers and services.
    exclude_paths:
      - protos/elastrain/v1/gpu_expander.proto
      - protos/elastrain/v1/memory_controller.proto
      - protos/elastrain/v1/node_service.proto
      - protos/elastrain/v1/node_tunnel_service.proto
      - protos/elastrain/v1/scheduling_service.proto
      - protos/elastrain/v1/worker_service.proto
managed:
  enabled: true
  override:
    - file_option: go_package
      value: elastrain/gen/elastrain/v1;elastrainv1
plugins:
  - local: sdk/typescript/node_modules/.bin/protoc-gen-es
    out: sdk/typescript/src/gen
    opt: [target=ts, import_extension=js]
    include_imports: true
  - local: protoc-gen-go
    out: sdk/go/gen
    opt: paths=source_relative
    include_imports: true
  - local: protoc-gen-go-grpc
    out: sdk/go/gen
    opt: paths=source_relative
    include_imports: true
