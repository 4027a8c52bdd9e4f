version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  # AIP-131 to AIP-136 have methods return the resource itself, which these two rules forbid.
  except: [RPC_REQUEST_RESPONSE_UNIQUE, RPC_RESPONSE_STANDARD_NAME]
breaking:
  use: [FILE]
  # They pass between the parts of one release, and no SDK has them.
  ignore: [protos/elastrain/v1/worker_service.proto, protos/elastrain/v1/batch_service.proto]
