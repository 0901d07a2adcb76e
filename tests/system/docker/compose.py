"""Reads docker/compose.yaml as Docker Compose does, as far as that file needs."""

import re
import shlex

import yaml

from tests.helpers.paths import ROOT

DOCKER = ROOT / "docker"


def services(**variables):
    variables = {"OMNICTL_TOKEN": "s3cret", **variables}

    def value(match):
        name, kind, default = match.groups()
        return variables[name] if kind == "?" else variables.get(name, default)

    text = re.sub(r"\$\{(\w+):([-?])(.*?)\}", value, (DOCKER / "compose.yaml").read_text())
    found = yaml.safe_load(text)["services"]
    return {name: service | {"command": shlex.split(service.get("command", ""))} for name, service in found.items()}
