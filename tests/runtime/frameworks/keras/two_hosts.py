"""Run by its test inside a network namespace of its own. It makes a second, joined to it by one cable."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import Cluster, succeeded, until
from tests.support.gate import GatedJob
from tests.support.waiting import wait_for

NEAR, FAR = "10.77.0.1", "10.77.0.2"


def ip(*words, inside=None):
    enter = ["nsenter", "--target", str(inside), "--net"] if inside else []
    subprocess.run([*enter, "ip", *words], check=True)


def main(folder):
    (folder / "near").mkdir(), (folder / "far").mkdir()
    with Cluster(folder / "near") as near, Cluster(folder / "far") as far:
        far.start("namespace", "unshare", "--net", "sleep", "900")
        other = far.processes["namespace"].pid
        wait_for(lambda: Path(f"/proc/{other}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        ip("link", "add", "near", "type", "veth", "peer", "name", "far", "netns", str(other))
        for name, address, inside in [("near", NEAR, None), ("far", FAR, other)]:
            ip("address", "add", f"{address}/24", "dev", name, inside=inside)
            ip("link", "set", name, "up", inside=inside)
            ip("link", "set", "lo", "up", inside=inside)

        near.up("--host", NEAR, "--slots", "1", "--name", "near")
        gated = GatedJob(near, workers=1, env={"ELASTRAIN_SILENCE_SECONDS": "10"})
        chief = gated.run_to(2).workers[0]
        join = ["join", near.address, "--token", near.admin.join_token(), "--slots", "1", "--name", "far"]
        far.start("node", "nsenter", "--target", other, "--net", far.program, *join)
        together = gated.grow_to(2)
        gated.run_to(12)

        ip("link", "set", "near", "down")
        gated.run_to(15)
        until(gated.job, lambda status: status.workers == [chief])
        ip("link", "set", "near", "up")
        gated.run_to(42)
        again = gated.grow_to(2)
        gated.release()

        hosts = {node.name: node.host for node in near.admin.nodes()}
        nodes = [[worker.node for worker in status.workers] for status in (together, again)]
        print(json.dumps({"sha256": succeeded(gated.job).weights_sha256, "hosts": hosts, "nodes": nodes}))


main(Path(sys.argv[1]))
