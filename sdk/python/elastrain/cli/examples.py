"""The examples at the end of each command's --help."""

EXAMPLES = {
    "submit": [
        "submit --workers 1..4 -- python train.py",
        "submit job.yaml --gpu-memory auto --secret WANDB_API_KEY",
        "submit --sweep lr=0.1,0.01 --sweep batch=32,64 -- python train.py",
    ],
    "run": ["run --workers 1..4 -- python train.py", "run job.yaml --seed 3 --outputs results"],
    "wait": ["wait 12 13 --timeout 2h", "wait sweep-20"],
    "cancel": ["cancel 12", "cancel sweep-20"],
    "pause": ["pause 12"],
    "resume": ["resume 12"],
    "resize": ["resize 12 2", "resize fashion 1..8"],
    "priority": ["priority 12 high"],
    "clean": ["clean 12 sweep-20"],
    "jobs": ["jobs --active --watch", "jobs --user alice --json"],
    "status": ["status 12", "status fashion --watch"],
    "compare": ["compare sweep-20 --by val_accuracy"],
    "logs": ["logs 12 -f --tail 20", "logs 12 --worker 1"],
    "outputs": ["outputs 12 results", "outputs 12 weights --checkpoint"],
    "events": ["events 12", "events -f --json"],
    "top": ["top", "top --json"],
    "usage": ["usage", "usage --since 2026-01 --by month --csv"],
    "dashboard": ["dashboard"],
    "up": ["up --detach", "up --detach --slots 4 --slot-memory 4GiB", "up --detach --host 192.0.2.10"],
    "down": ["down"],
    "join": ["join 192.0.2.10:7410 --token TOKEN", "join 192.0.2.10:7410 --token TOKEN --slots 0 --cpus 32"],
    "serve": ["serve job-manager --listen 0.0.0.0:7410", "serve gpu-expander --pack"],
    "login": ["login 192.0.2.10:7410"],
    "nodes": ["nodes --watch", "nodes token"],
    "drain": ["drain gpu-3"],
    "undrain": ["undrain gpu-3"],
    "users": ["users add alice --quota 4 --expires 180d", "users set alice --weight 2"],
    "certificates": ["certificates tls --host head.example.org"],
    "backup": ["backup cluster.tar"],
    "restore": ["restore cluster.tar"],
    "health": ["health 127.0.0.1:7410", "health --node gpu-3"],
    "doctor": ["doctor", "doctor --gpu"],
    "verify": ["verify 12"],
    "plan": ["plan tasks.yaml --prices vms.csv --deadline 8h"],
    "leases": ["leases"],
    "simulate": ["simulate workload.csv --profiles profiles --nodes 16 --gpus-per-node 4"],
    "demo": ["demo"],
}


def epilog_of(command: str) -> str:
    lines = [f"elastrain {example}" for example in EXAMPLES.get(command, [])]
    return "\n\n".join(["Examples:", *lines]) if lines else ""
