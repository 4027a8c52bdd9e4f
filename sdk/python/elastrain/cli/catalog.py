"""Every command, with its line in `--help` and its examples. Listing them imports none of them."""

from typing import NamedTuple


class Command(NamedTuple):
    module: str
    """The one in `commands` that has a function or a Typer group of its name. Empty: the full install's."""
    summary: str
    examples: list[str]


GROUPS = {
    "Run jobs": {
        "submit": Command(
            "submit",
            "Queue a job, a sweep or a search",
            [
                "submit --workers 1..4 -- python train.py",
                "submit job.yaml --gpu-memory auto --secret WANDB_API_KEY",
                "submit --sweep lr=0.1,0.01 --sweep batch=32,64 -- python train.py",
                "submit --search lr=log:1e-5..1e-1 --trials 32 --stop-early val_loss -- python train.py",
                "submit --input model.keras=job:41/model.keras --tag paper -- python evaluate.py",
            ],
        ),
        "run": Command(
            "run",
            "Submit a job, follow its log and fetch its outputs",
            ["run --workers 1..4 -- python train.py", "run job.yaml --seed 3 --outputs results"],
        ),
        "rerun": Command(
            "rerun",
            "Repeat a job, or branch from its checkpoint",
            ["rerun 12", "rerun 12 --from-checkpoint --env EPOCHS=20"],
        ),
        "tag": Command("steering", "Tag jobs", ["tag 12 paper baseline", "tag 12 paper --remove"]),
        "wait": Command("steering", "Wait for jobs to end", ["wait 12 13 --timeout 2h", "wait sweep-20"]),
        "cancel": Command("steering", "End jobs", ["cancel 12", "cancel sweep-20", "cancel --user alice"]),
        "pause": Command("steering", "Checkpoint jobs and free their devices", ["pause 12"]),
        "resume": Command("steering", "Queue paused jobs again", ["resume 12"]),
        "resize": Command(
            "steering", "Set a job's number of workers", ["resize 12 2", "resize fashion 1..8"]
        ),
        "priority": Command("steering", "Order your own jobs", ["priority 12 high"]),
        "verify": Command(
            "verify", "Run a job again at another size, and compare the weights", ["verify 12"]
        ),
        "clean": Command("job_files", "Delete the files of ended jobs", ["clean 12 sweep-20"]),
    },
    "Look at jobs": {
        "jobs": Command(
            "jobs",
            "List jobs: what runs, what waits, and why",
            [
                "jobs --active --watch",
                "jobs --user alice --json",
                "jobs --state failed --since 2d --tag paper",
            ],
        ),
        "status": Command("jobs", "Show one job", ["status 12", "status fashion --watch"]),
        "compare": Command(
            "results",
            "Rank jobs, and show what differs",
            ["compare sweep-20 --by val_accuracy", "compare 12 15"],
        ),
        "history": Command(
            "results", "List every row of a job's metrics", ["history 12", "history sweep-20 --csv"]
        ),
        "events": Command("jobs", "List what has happened", ["events 12", "events -f --json"]),
        "logs": Command("job_files", "Print a job's output", ["logs 12 -f --tail 20", "logs 12 --worker 1"]),
        "outputs": Command(
            "job_files", "Download a job's files", ["outputs 12 results", "outputs 12 weights --checkpoint"]
        ),
        "top": Command("devices", "Show each device's memory and use", ["top", "top --json"]),
        "usage": Command(
            "usage", "Show GPU-hours", ["usage", "usage --since 2026-01 --by month --csv", "usage --by tag"]
        ),
        "dashboard": Command("users", "Print the address of the web page", ["dashboard"]),
    },
    "Work inside jobs": {
        "shell": Command(
            "interactive",
            "Get a terminal on a device",
            ["shell", "shell --gpu-memory 4GiB --python active", "shell job.yaml -- python -m pdb train.py"],
        ),
        "notebook": Command(
            "interactive", "Start JupyterLab on a device", ["notebook", "notebook --gpu-memory 4GiB"]
        ),
        "attach": Command("interactive", "Join a shell or a notebook again", ["attach 12", "attach shell"]),
        "exec": Command(
            "looking_in",
            "Run a command beside a running job",
            ["exec 12 -- nvidia-smi", "exec 12 --worker 1"],
        ),
        "stacks": Command("looking_in", "Show where a job's Python processes are", ["stacks 12"]),
        "forward": Command(
            "looking_in",
            "Reach a port of a running job",
            ["forward 12 8000", "forward 12 80 --local-port 8080"],
        ),
        "tensorboard": Command(
            "looking_in",
            "Watch jobs and sweeps in TensorBoard",
            ["tensorboard 12 15", "tensorboard sweep-20"],
        ),
    },
    "Connect to a cluster, or manage it": {
        "login": Command("users", "Remember a cluster's address and your token", ["login 192.0.2.10:7410"]),
        "doctor": Command("doctor", "Check this machine and its cluster", ["doctor", "doctor --gpu"]),
        "users": Command(
            "users",
            "Add, list, change and revoke users",
            ["users add alice --quota 4 --expires 180d", "users set alice --weight 2 --admin"],
        ),
        "nodes": Command(
            "devices", "List nodes and their devices", ["nodes --watch", "nodes token", "nodes remove gpu-3"]
        ),
        "drain": Command(
            "devices", "Move jobs off a node", ["drain gpu-3", "drain gpu-3 --wait --reason 'new driver'"]
        ),
        "undrain": Command("devices", "Let a node take jobs again", ["undrain gpu-3"]),
        "leases": Command("leases", "List applied plans and their VMs", ["leases"]),
    },
    "With the full install": {
        "demo": Command("", "Watch a job grow, shrink and keep its bits", ["demo"]),
        "up": Command(
            "",
            "Run a whole cluster on this machine",
            ["up --detach", "up --detach --slots 4 --slot-memory 4GiB", "up --detach --host 192.0.2.10"],
        ),
        "down": Command("", "Stop it", ["down"]),
        "join": Command(
            "",
            "Make this machine a node",
            ["join 192.0.2.10:7410 --token TOKEN", "join 192.0.2.10:7410 --token TOKEN --slots 0 --cpus 32"],
        ),
        "serve": Command(
            "",
            "Run one service as its own process",
            ["serve job-manager --listen 0.0.0.0:7410", "serve gpu-expander --pack"],
        ),
        "certificates": Command(
            "", "Make a cluster's certificates", ["certificates tls --host head.example.org"]
        ),
        "backup": Command("", "Write the cluster's state to a file", ["backup cluster.tar"]),
        "restore": Command("", "Make a backup the cluster's state", ["restore cluster.tar"]),
        "health": Command(
            "", "Check a service, for a container's probe", ["health 127.0.0.1:7410", "health --node gpu-3"]
        ),
        "plan": Command(
            "",
            "Find the cheapest cloud VMs for a list of tasks",
            ["plan tasks.yaml --prices vms.csv --deadline 8h"],
        ),
        "simulate": Command(
            "",
            "Replay a trace through the scheduler",
            ["simulate workload.csv --profiles profiles --nodes 16 --gpus-per-node 4"],
        ),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}


def overview() -> str:
    lines = [
        "Usage: elastrain COMMAND [ARGS]...",
        "",
        "A shared GPU cluster where training jobs grow and shrink, and end with the same bits.",
    ]
    options = {
        "COMMAND --help": "Show a command's flags, with examples",
        "--version": "Print the version",
        "--install-completion": "Complete commands, flags and jobs with Tab, in your shell",
        "--show-completion": "Print the script that does so",
    }
    for title, group in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<14}{command.summary}" for name, command in group.items())]
    return "\n".join([*lines, "", "Options:", *(f"  {flag:<22}{text}" for flag, text in options.items())])
