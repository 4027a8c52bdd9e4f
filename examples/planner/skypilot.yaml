# A provider file: `elastrain serve planner --provider skypilot.yaml`. See docs/cluster/leases.md.
# It needs `sky` and `jq` on the planner's PATH. Set `address`, and put Elastrain's wheel into ./vm.
address: head.example.com:7410
launch_timeout: 20m
list_interval: 30s

launch: |
  if [ -n "$ELASTRAIN_SPOT" ]; then spot=--use-spot; else spot=--no-use-spot; fi
  sky launch --yes --detach-run --cluster "$ELASTRAIN_LEASE" \
    --infra "$ELASTRAIN_CLOUD/$ELASTRAIN_REGION${ELASTRAIN_ZONE:+/$ELASTRAIN_ZONE}" \
    --instance-type "$ELASTRAIN_INSTANCE_TYPE" --gpus "$ELASTRAIN_GPU_TYPE:$ELASTRAIN_GPUS" "$spot" \
    --down --idle-minutes-to-autostop 1 --wait-for jobs \
    --env ELASTRAIN_ADDRESS --env ELASTRAIN_LEASE --env ELASTRAIN_SHUTDOWN_AT --secret ELASTRAIN_JOIN_TOKEN \
    --env ELASTRAIN_PYTHON --env ELASTRAIN_CONSTRAINTS \
    --workdir vm '
      printf "%s\n" $ELASTRAIN_CONSTRAINTS > constraints.txt
      left=$((ELASTRAIN_SHUTDOWN_AT - $(date +%s)))
      test "$left" -gt 0 && timeout --kill-after 10 "$left" sh -ec "
        pip install uv
        uv tool run --python $ELASTRAIN_PYTHON --constraints constraints.txt \
          --from \"$(ls ./elastrain-*.whl)[gpu]\" \
          elastrain join $ELASTRAIN_ADDRESS --name $ELASTRAIN_LEASE"'

list: |
  clusters=$(sky status --refresh --output json)
  printf '%s\n' "$clusters" | sed -n '/^\[/,$p' | jq -r '.[].name'

release: sky down --yes "$ELASTRAIN_LEASE"
