"""Runs a node's self-test of freezing on the first card."""

import os
import sys

import pynvml

from elastrain_runtime.core.cuda_checkpoint_trial import failure_of_trial


def main() -> None:
    pynvml.nvmlInit()
    first = os.getenv("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip() or "0"
    if first.isdecimal():
        card = pynvml.nvmlDeviceGetHandleByIndex(int(first))
    else:
        card = pynvml.nvmlDeviceGetHandleByUUID(first)

    def is_on_the_card(pid: int) -> bool:
        return any(each.pid == pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card))

    if not (failure := failure_of_trial(pynvml.nvmlDeviceGetUUID(card), is_on_the_card)):
        print("Its memory left the card and came back unchanged, and unified memory is noticed.")
    elif "older than 570" in failure:
        print(f"No job is frozen here, because {failure}.")
    else:
        sys.exit(f"No job is frozen here, because {failure}.")


if __name__ == "__main__":
    main()
