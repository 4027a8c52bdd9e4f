"""Price lists in SkyPilot's catalogue format: one row for each kind of VM and place, in dollars an hour."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from elastrain.base.errors import InvalidInputError
from elastrain.base.readers.text_file import read_text
from elastrain_kit.sheet import Row, Sheet, parse_sheet
from elastrain_planner.files.download import download_text, is_url, public_part
from elastrain_planner.model import CPU, MAX_GPUS_PER_VM, MAX_USD_PER_HOUR, VmType

MAX_BYTES = 64 * 1024 * 1024

_REQUIRED = ("InstanceType", "AcceleratorName", "AcceleratorCount", "Price")
_CLOUDS = ("aws", "azure", "gcp", "lambda")

# GCP prices GPUs and hosts in separate rows. Newer GPUs come with one host for each count.
_GCP_FIXED_HOSTS = {
    "A100": {
        1: "a2-highgpu-1g",
        2: "a2-highgpu-2g",
        4: "a2-highgpu-4g",
        8: "a2-highgpu-8g",
        16: "a2-megagpu-16g",
    },
    "A100-80GB": {count: f"a2-ultragpu-{count}g" for count in (1, 2, 4, 8)},
    "B200": {8: "a4-highgpu-8g"},
    "H100": {count: f"a3-highgpu-{count}g" for count in (1, 2, 4, 8)},
    "H100-MEGA": {8: "a3-megagpu-8g"},
    "H200": {8: "a3-ultragpu-8g"},
    "L4": {1: "g2-standard-8", 2: "g2-standard-24", 4: "g2-standard-48", 8: "g2-standard-96"},
}
# The older ones go on any N1 host. We take 8 vCPUs a GPU, enough to feed it.
_GCP_N1_GPUS = ("K80", "P4", "P100", "T4", "V100")
# TensorFlow's wheel needs an NVIDIA card of compute capability 6.0, which came after Kepler and Maxwell.
_UNUSABLE = re.compile(
    r"\b([km]\d{1,4}m?|mi\d+x?|v[567]\d0|radeon|amd|instinct|gaudi\d?|inferentia\d?|trainium\d?|tpu|fpga|virtex)\b",
    re.IGNORECASE,
)
# The cheapest VMs of a catalogue are too small to install and run a task.
_LEAST_HOST = {"vcpus": 4, "memorygib": 8}


@dataclass
class PriceList:
    vm_types: list[VmType] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # by GPU type in lower case: a row, and why
    unusable: set[str] = field(default_factory=set)  # GPU types
    without_gpus: list[VmType] = field(default_factory=list)


def read_prices(source: str) -> PriceList:
    """From a file or an HTTP URL."""
    if is_url(source):
        shown = public_part(source)
        return parse_prices(download_text(source, MAX_BYTES), shown, _cloud_name(PurePosixPath(shown)))
    path = Path(source)
    return parse_prices(read_text(path, MAX_BYTES), source, _cloud_name(PurePosixPath(path.absolute())))


def parse_prices(text: str, source: str, cloud: str) -> PriceList:
    sheet = parse_sheet(text, source, _REQUIRED)
    decimal_mark = sheet.decimal_mark(["price", "spotprice", "acceleratorcount"])
    hosts = {
        _host_key(row, row.text("instancetype")): row for row in sheet.rows if not row.has("acceleratorname")
    }
    prices = PriceList()
    for row in sheet.rows:
        gpu_type = row.text("acceleratorname")
        if not row.has("acceleratorname"):
            prices.without_gpus += _offers_without_gpus(sheet, row, cloud, decimal_mark)
        elif _UNUSABLE.search(gpu_type):
            prices.unusable.add(gpu_type)
            prices.left_out.setdefault(
                gpu_type.casefold(), f"{row.place} has a GPU that TensorFlow cannot use"
            )
        else:
            for offer in _offers(sheet, row, hosts, cloud, decimal_mark):
                if isinstance(offer, VmType):
                    prices.vm_types.append(offer)
                else:
                    prices.left_out.setdefault(gpu_type.casefold(), f"{row.place} {offer}")
    if not (prices.vm_types or (prices.without_gpus and not prices.left_out)):
        example = next((f" For one, {reason}." for reason in prices.left_out.values()), "")
        raise InvalidInputError(f"{source} has no price for a VM with whole GPUs.{example}")
    return prices


def _offers(
    sheet: Sheet, row: Row, hosts: dict[tuple[str, ...], Row], cloud: str, decimal_mark: str
) -> Iterator[VmType | str]:
    """The row's on-demand and spot offers, or why it has none."""
    count = sheet.number(row, "acceleratorcount", decimal_mark)
    gpu_type, instance_type = row.text("acceleratorname"), row.text("instancetype")
    if not count.is_integer() or not 1 <= count <= MAX_GPUS_PER_VM:
        yield f"has {count:g} GPUs, where a VM needs 1 to {MAX_GPUS_PER_VM} whole ones"
        return
    parts = [row]
    if not row.has("instancetype"):
        names = _gcp_hosts(gpu_type.upper(), int(count))
        host = next(filter(None, (hosts.get(_host_key(row, name)) for name in names)), None)
        if host is None:
            yield f"has no InstanceType, and no row prices its host{f' {names[0]}' if names else ''} there"
            return
        parts.append(host)
        instance_type, cloud = host.text("instancetype"), "gcp"
    for key in ("price", "spotprice"):
        # Clouds' catalogues write a blank or 0 for what is not offered. In one's own list, 0 is free.
        may_be_free = key == "price" and cloud not in _CLOUDS and "gpuinfo" not in sheet.titles
        known = [sheet.number(part, key, decimal_mark) for part in parts if part.has(key)]
        if sum(known) > MAX_USD_PER_HOUR:
            raise sheet.error(
                row, key, f'"{row.text(key)}" is above the limit of {MAX_USD_PER_HOUR} an hour.'
            )
        if len(known) == len(parts) and (known[0] > 0 or may_be_free):
            region, zone = row.text("region"), row.text("availabilityzone")
            price = round(sum(known), 9)
            yield VmType(instance_type, gpu_type, int(count), price, cloud, region, zone, key == "spotprice")
        elif key == "price":
            yield "has no price"


def _offers_without_gpus(sheet: Sheet, row: Row, cloud: str, decimal_mark: str) -> list[VmType]:
    name = row.text("instancetype")
    needs_gpus = re.match(r"(a[234]x?|g[24])-", name)  # GCP's hosts that come only with their GPUs
    if not name or needs_gpus or name.lower().endswith(("total", "sum")) or "arm" in row.text("arch").lower():
        return []
    try:
        numbers = {
            key: sheet.number(row, key, decimal_mark)
            for key in ("price", "spotprice", *_LEAST_HOST)
            if row.has(key)
        }
    except InvalidInputError:  # a note or a subtotal, say, which must not spoil the GPUs' prices
        return []
    if any(numbers.get(key, least) < least for key, least in _LEAST_HOST.items()):
        return []
    return [
        VmType(
            name,
            CPU,
            0,
            numbers[key],
            cloud,
            row.text("region"),
            row.text("availabilityzone"),
            key == "spotprice",
        )
        for key in ("price", "spotprice")
        if 0 < numbers.get(key, 0) <= MAX_USD_PER_HOUR
    ]


def _gcp_hosts(gpu_type: str, count: int) -> list[str]:
    if gpu_type in _GCP_N1_GPUS:
        return [f"n1-standard-{8 * count}", f"n1-highmem-{8 * count}"]
    host = _GCP_FIXED_HOSTS.get(gpu_type, {}).get(count)
    return [host] if host else []


def _host_key(row: Row, instance_type: str) -> tuple[str, ...]:
    return tuple(
        name.casefold() for name in (instance_type, row.text("region"), row.text("availabilityzone"))
    )


def _cloud_name(path: PurePosixPath) -> str:
    """A catalogue does not name its cloud, but its path may. SkyPilot keeps each as `CLOUD/vms.csv`."""
    if path.stem.lower() == "vms":
        return path.parent.name.lower()
    return next((word for word in re.split(r"[\W_]", path.stem.lower()) if word in _CLOUDS), "")
