# Three small MXNet models on handwritten digits. As a trial on this machine:
#   elastrain up --detach --provider local
#   elastrain plan examples/mxnet/tasks.yaml --prices examples/planner/prices-2026-12.csv --apply --wait
# The runtimes are guesses that leave time for the install.
deadline: 20m
budget: 1
boot_time: 1m
requirements: requirements.txt
tasks:
  - {name: mlp, runtime: {T4: 3m, V100: 2m}, command: python train.py mlp}
  - {name: lenet, runtime: {T4: 4m, V100: 2m}, command: python train.py lenet}
  - {name: lenet-slow, runtime: {T4: 4m, V100: 2m}, command: python train.py lenet --learning-rate 0.003}
