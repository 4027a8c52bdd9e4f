"""Runs a Compose file's own commands and environment as processes, which needs no image to be built.

A mounted path becomes a folder of the test's, and a host with a port becomes a free port on loopback.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.tools import ROOT, free_port, require

_IMAGE_ENVIRONMENT = dict(re.findall(r"^ENV (\w+)=(\S+)$", (ROOT / "deploy/Dockerfile").read_text(), re.M))


def deploy_with_secrets(folder):
    """A copy of deploy/, as an admin has it after making the secrets."""
    deploy = shutil.copytree(
        ROOT / "deploy", folder / "deploy", ignore=shutil.ignore_patterns(".env", "secrets")
    )
    subprocess.run([sys.executable, deploy / "make_secrets.py", "--host", "head.example"], check=True)
    return deploy


def read_compose(deploy, *overrides):
    files = [word for name in ("compose.yaml", *overrides) for word in ("--file", deploy / name)]
    command = [require("docker-compose"), *files, "config", "--format", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["services"]


class Stack:
    def __init__(self, cluster, services):
        self._cluster, self.services = cluster, services
        self._ports = {}
        self._mounts = {name: {} for name in services}
        for name in services:
            self._mount(name)

    def port(self, number):
        if int(number) not in self._ports:
            self._ports[int(number)] = free_port()
        return self._ports[int(number)]

    def start(self, name, *entrypoint):
        command = [self._translate(name, word) for word in self.services[name]["command"]]
        if os.geteuid() != 0:
            command = [word.replace("--isolate-users", "--no-isolate-users") for word in command]
        variables = map("=".join, self._environment(name).items())
        self._cluster.start(name, "env", *variables, *entrypoint, *command)

    def execute(self, name, *command):
        """As `docker compose exec` would."""
        program = self._cluster.program if command[0] == "elastrain" else require(command[0])
        arguments = [self._translate(name, word) for word in command[1:]]
        env = self._cluster.env | self._environment(name)
        return subprocess.run([program, *arguments], env=env, capture_output=True)

    def is_healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.execute(name, *command).returncode == 0

    def _environment(self, name):
        service = self.services[name]
        env = (_IMAGE_ENVIRONMENT if "build" in service else {}) | service.get("environment", {})
        return {key: self._translate(name, value) for key, value in env.items()}

    def _mount(self, name):
        root, volumes = self._cluster.folder / "containers" / name, self.services[name].get("volumes", [])
        targets = [volume["target"] for volume in volumes]
        for target in [*targets, *(_IMAGE_ENVIRONMENT.values() if "build" in self.services[name] else [])]:
            self._mounts[name][target] = root / target.lstrip("/")
        for volume in volumes:
            place = self._mounts[name][volume["target"]]
            place.parent.mkdir(parents=True, exist_ok=True)
            if volume["type"] == "volume":
                place.mkdir()
            else:
                (shutil.copytree if Path(volume["source"]).is_dir() else shutil.copy)(volume["source"], place)
        for settings in [*root.rglob("*.conf"), *root.rglob("*.yml")]:
            settings.write_text(self._translate(name, settings.read_text()))

    def _translate(self, name, text):
        """Only services on one of its networks have names that a service can resolve."""
        networks = self.services[name]["networks"].keys()
        peers = [peer for peer, service in self.services.items() if networks & service["networks"].keys()]
        hosts = "|".join(map(re.escape, ["0.0.0.0", "127.0.0.1", *peers]))
        text = re.sub(rf"(?<![\w-])(?:{hosts}):(\d+)", lambda m: f"127.0.0.1:{self.port(m[1])}", text)
        assert not re.search(rf"\b({'|'.join(self.services)}):\d", text), f"{name} cannot reach {text}"
        paths = "|".join(map(re.escape, self._mounts[name]))
        text = re.sub(rf"(?<![\w/])({paths})\b", lambda m: str(self._mounts[name][m[1]]), text)
        if re.fullmatch(r"\d{4}", text):
            return str(self.port(text))
        return "127.0.0.1" if text == "0.0.0.0" else text
