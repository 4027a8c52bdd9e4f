"""Money, times and VM types as the planner writes them."""

import math
import time

from elastrain_planner.model import VmType


def money(dollars: float) -> str:
    return f"${dollars:,.2f}" if dollars >= 0.1 or dollars == 0 else f"${dollars:.2g}"


def exact_duration(seconds: int) -> str:
    """`2h5m30s`. Unrounded, since a user may paste it back as a deadline."""
    parts = zip((seconds // 3600, seconds // 60 % 60, seconds % 60), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def gpus_of(vm: VmType) -> str:
    return (f"{vm.gpus}x{vm.gpu_type}" if vm.gpus else "none") + " spot" * vm.spot


def date_in(seconds: float, now: float, with_zone: bool = False) -> str:
    """`Fri 2027-01-01 17:00`, in local time. Rounded up, since a user may paste it back as a deadline."""
    moment = time.localtime(math.ceil((now + seconds) / 60) * 60)
    return time.strftime("%a %Y-%m-%d %H:%M" + " %Z" * with_zone, moment)


def one_line(name: str) -> str:
    """A user's name for something, safe to draw."""
    return "".join(letter if letter.isprintable() else " " for letter in name)
