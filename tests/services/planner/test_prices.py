import http.server
import threading
from dataclasses import replace

import pytest

from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain_planner.files import prices
from elastrain_planner.files.order import read_order
from elastrain_planner.files.prices import parse_prices, read_prices
from elastrain_planner.model import VmType

HEADER = "InstanceType,AcceleratorName,AcceleratorCount,Price,SpotPrice,Region\n"
CLEAN = HEADER + "small,T4,1.0,1.204,0.25,east\nlarge,V100,4.0,12.5,,east\n"
OFFERS = [
    VmType("small", "T4", 1, 1.204, region="east"),
    VmType("small", "T4", 1, 0.25, region="east", spot=True),
    VmType("large", "V100", 4, 12.5, region="east"),
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        GERMAN.encode(),
        f"sep=;\nPreise f\u00fcr Mai;;\n\n{GERMAN};;;;;\n".encode("cp1252"),
        CLEAN.replace(
            HEADER, "instance_type, ACCELERATOR NAME ,acceleratorcount,Price ($/h),Spot-Price,region\n"
        ).encode(),
        CLEAN.replace("12.5,", '"$12.50",n/a').encode(),
        (CLEAN + HEADER + "cpu-only,,,0.1,,east\nTotal,,,13.7,,\n").encode(),
    ],
    ids=["clean", "windows", "utf-16", "decimal commas", "title", "headings", "dollar sign", "other rows"],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "list.csv").write_bytes(content)
    assert read_prices(str(tmp_path / "list.csv")).vm_types == OFFERS


def test_on_gcp_a_vm_costs_its_gpus_and_a_host_in_the_same_zone():
    text = """InstanceType,AcceleratorName,AcceleratorCount,GpuInfo,Region,AvailabilityZone,Price,SpotPrice
n1-standard-1,,,,r,r-a,0.05,0.01
n1-standard-16,,,,r,r-b,9,9
n1-standard-16,,,,r,r-a,0.75,0.25
a2-highgpu-1g,,,,r,r-a,1,
,V100,2,"{'Gpus': [{'Name': 'V100', 'Count': 2}]}",r,r-a,5,2
,A100,1,,r,r-a,3,1
,L4,1,,r,r-a,0.5,0.2
"""
    parsed = parse_prices(text, "vms.csv", "")
    assert parsed.vm_types == [
        VmType("n1-standard-16", "V100", 2, 5.75, "gcp", "r", "r-a"),
        VmType("n1-standard-16", "V100", 2, 2.25, "gcp", "r", "r-a", spot=True),
        VmType("a2-highgpu-1g", "A100", 1, 4, "gcp", "r", "r-a"),
    ]
    assert parsed.left_out == {
        "l4": "vms.csv:8 has no InstanceType, and no row prices its host g2-standard-8 there"
    }


def test_fractions_of_a_gpu_and_blank_or_zero_prices_are_not_on_offer():
    parsed = parse_prices(
        CLEAN + "third,A10,0.333,0.9,,east\nx,H100,8,,,east\ny,B200,8,0.0,0,east\n", "p.csv", "aws"
    )
    assert parsed.vm_types == [replace(vm, cloud="aws") for vm in OFFERS]
    assert parsed.left_out == {
        "a10": "p.csv:4 has 0.333 GPUs, where a VM needs 1 to 64 whole ones",
        "h100": "p.csv:5 has no price",
        "b200": "p.csv:6 has no price",
    }


def test_zero_is_a_price_in_a_list_that_is_no_clouds_catalogue():
    assert parse_prices(HEADER + "lab,T4,1,0,0,east", "p.csv", "").vm_types == [
        VmType("lab", "T4", 1, 0, region="east")
    ]


def test_gpus_that_tensorflow_cannot_use_are_left_out_and_said(tmp_path):
    unusable = ["Gaudi HL-205", "K80", "M60", "MI25", "Radeon Pro V520", "tpu-v3-8"]
    usable = ["A10G", "P100", "V100-32GB", "H100-MEGA", "RTX6000", "GH200"]
    (tmp_path / "p.csv").write_text(HEADER + "".join(f"vm,{name},1,1,,east\n" for name in unusable + usable))
    order, warnings = read_order(None, [str(tmp_path / "p.csv")])
    assert [vm.gpu_type for vm in order.vm_types] == usable
    assert warnings == [f"TensorFlow cannot use {', '.join(unusable)}, so those VMs are left out."]


def test_a_vm_without_a_gpu_is_on_offer_if_it_is_large_enough_and_can_be_had_alone():
    rows = "tiny,,,0.01,2,1\nroomy,,,0.2,4,16\na2-highgpu-1g,,,0.1,12,85\nTotal,,,0.31,,\n"
    parsed = parse_prices(HEADER.replace("SpotPrice,Region", "vCPUs,MemoryGiB") + rows, "p.csv", "")
    assert parsed.without_gpus == [VmType("roomy", "CPU", 0, 0.2)]


@pytest.mark.parametrize(
    ("name", "cloud"), [("AWS_prices.csv", "aws"), ("oci/vms.csv", "oci"), ("may.csv", "")]
)
def test_the_path_names_the_cloud(tmp_path, name, cloud):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(CLEAN)
    assert read_prices(str(tmp_path / name)).vm_types[0].cloud == cloud


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "p.csv: found no column InstanceType"),
        (CLEAN.replace(",Price", ",Cost"), "p.csv: found no column Price. A header row must name"),
        (CLEAN.replace("SpotPrice", "price"), 'p.csv:1: there are two columns "price"'),
        (CLEAN.replace("12.5", "cheap"), 'p.csv:3: Price: "cheap" is not a number'),
        (CLEAN.replace("12.5", "-1"), 'p.csv:3: Price: "-1" is not a number of zero or more'),
        (CLEAN.replace("12.5", "\u20ac12"), 'p.csv:3: Price: "\u20ac12" is not a number'),
        (CLEAN.replace("12.5", "1e9"), "above the limit"),
        (CLEAN.replace("12.5", "12,5"), "p.csv:3: this row has 7 values for 6 columns"),
        (CLEAN.replace("small", '"small'), "p.csv:2: a quote is opened and never closed"),
        (
            HEADER + 'a,T4,1,"1,204",,east',
            'p.csv:2: Price: "1,204" can be read in two ways. Write 1204 or 1.204',
        ),
        (HEADER + "a,T4,1,,,east", "no price for a VM with whole GPUs. For one, p.csv:2 has no price"),
        ("PK\x03\x04\0", "is not a text file"),
    ],
)
def test_a_bad_list_is_told_where_and_why(text, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_prices(text, "p.csv", "")


@pytest.fixture(scope="module")
def site():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if "missing" in self.path else 200)
            self.send_header("Content-Length", str(len(CLEAN) + ("cut" in self.path)))
            self.end_headers()
            self.wfile.write(CLEAN.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_list_is_read_from_a_url(site):
    offers = read_prices(f"{site}/v7/azure/vms.csv?token=1").vm_types
    assert [(vm.cloud, vm.usd_per_hour) for vm in offers] == [
        ("azure", 1.204),
        ("azure", 0.25),
        ("azure", 12.5),
    ]


def test_a_failed_download_is_named_without_its_secret(site):
    with pytest.raises(InvalidInputError, match=r"/missing\.csv: the server answers 404"):
        read_prices(f"{site}/missing.csv?signature=secret")


def test_a_download_that_is_cut_short_is_not_used(site):
    with pytest.raises(ElastrainError, match="the connection ended early"):
        read_prices(f"{site}/cut.csv")


def test_a_download_has_a_limit_of_size(site, monkeypatch):
    monkeypatch.setattr(prices, "MAX_BYTES", 100)
    with pytest.raises(InvalidInputError, match="larger than the limit of 100B"):
        read_prices(f"{site}/list.csv")
