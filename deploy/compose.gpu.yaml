# Gives this machine's GPUs to one node. It needs the NVIDIA Container Toolkit.
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build --detach
services:
  node-1:
    build:
      args: {EXTRAS: "postgres,gpu"}
    command: [serve, node, --name, node-1, --isolate-users, --stop-workers]
    # NVML names processes by the host's pids. Without those, no memory could be traced to its job.
    pid: host
    init: false
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}

  # Left out, so that no job lands on a CPU slot.
  node-2:
    profiles: [cpu-slots]
