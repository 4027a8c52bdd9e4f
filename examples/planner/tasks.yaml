# A small model search: prepare the data, try eight settings, train the two winners, and evaluate.
#   elastrain plan examples/planner/tasks.yaml --prices examples/planner/prices-2026-12.csv
deadline: 8h
billing: hourly
boot_time: 3m
quotas:
  - {gpu_type: A100, max_gpus: 4}
tasks:
  - name: prepare
    runtime: {T4: 25m, L4: 20m, V100: 18m, A100: 15m}
  - {name: resnet-a, after: [prepare], runtime: {T4: 2h10m, L4: 1h20m, V100: 45m, A100: 24m}}
  - {name: resnet-b, after: [prepare], runtime: {T4: 3h20m, L4: 2h5m, V100: 1h10m, A100: 37m}}
  - {name: resnet-c, after: [prepare], runtime: {T4: 1h15m, L4: 48m, V100: 27m, A100: 15m}}
  - {name: resnet-d, after: [prepare], runtime: {T4: 5h30m, L4: 3h25m, V100: 2h, A100: 1h2m}}
  - {name: vit-a, after: [prepare], runtime: {L4: 2h40m, V100: 1h35m, A100: 35m}}
  - {name: vit-b, after: [prepare], runtime: {L4: 4h10m, V100: 2h25m, A100: 52m}}
  - {name: vit-c, after: [prepare], runtime: {L4: 1h10m, V100: 42m, A100: 16m}}
  - {name: vit-d, after: [prepare], runtime: {L4: 5h45m, V100: 3h20m, A100: 1h14m}}
  - name: resnet-final
    gpus: 2
    after: [resnet-a, resnet-b, resnet-c, resnet-d]
    runtime: {T4: 6h40m, L4: 4h10m, V100: 2h20m, A100: 1h15m}
  - name: vit-final
    gpus: 4
    after: [vit-a, vit-b, vit-c, vit-d]
    runtime: {V100: 4h30m, A100: 1h40m, H100: 50m}
  - name: evaluate
    after: [resnet-final, vit-final]
    runtime: {T4: 20m, L4: 14m, V100: 10m, A100: 6m}
