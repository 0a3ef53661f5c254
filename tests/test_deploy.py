"""No container is started. Their own tools check the files, and their commands run as processes."""

import json
import os
import re
import subprocess
import sys

import httpx
import kubernetes_validate
import pytest
import yaml

import stepwatch
from stepwatch.http.exposure import check_grpc, check_http
from stepwatch.settings import Settings
from tests.support.programs import ROOT, missing, wait_until

TOKENS = {"STEPWATCH_PUBLISH_TOKEN": "p" * 32, "STEPWATCH_ADMIN_TOKEN": "a" * 32}
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()
IMAGE_SETTINGS = dict(re.findall(r"(STEPWATCH_\w+)=(\S+)", DOCKERFILE))


def run_tool(name, *arguments, **env):
    tool = ROOT / ".tools" / "deploy" / "bin" / name
    if not tool.exists():
        missing(f"{name} is not installed: run `make deploy-tools`")
    return subprocess.check_output([tool, *arguments], cwd=ROOT, env=os.environ | env, text=True)


def read_compose(**env):
    printed = run_tool("docker-compose", "--profile", "demo", "config", "--format", "json", **env)
    return json.loads(printed)["services"]


def read_manifests():
    return list(yaml.safe_load_all(run_tool("kustomize", "build", "deploy/kubernetes")))


def start(site, command, variables):
    """With the file's settings, but for the addresses and the folder, which must be the test's."""
    variables = IMAGE_SETTINGS | {name: value for name, value in variables.items() if value}
    settings = Settings(**{k.removeprefix("STEPWATCH_").lower(): v for k, v in variables.items()})
    check_http(settings, lone_gateway=command == ["gateway"])
    check_grpc(settings)
    for name in ("HTTP", "GRPC", "DATA", "KAFKA", "KAFKA_REPLICATION"):
        variables.pop(f"STEPWATCH_{name}", None)
    return site.start(*command, env=variables)


def test_image_runs_as_the_manifests_user_from_files_that_exist():
    assert re.findall(r"^USER (\S+)", DOCKERFILE, re.MULTILINE) == ["10001"]
    for line in re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE):
        assert all((ROOT / source).exists() for source in line.split())


@pytest.mark.parametrize("tokens", [{}, TOKENS], ids=["as it is", "with tokens"])
def test_compose_settings_pass_the_checks_at_start(tokens):
    for name, service in read_compose(**tokens).items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        if name in ("gateway", "consumer"):
            given = {k[10:].lower(): v for k, v in service["environment"].items() if v}
            check_http(Settings(**given), lone_gateway=name == "gateway")
            check_grpc(Settings(**given))
            assert bool(Settings(**given).admin_token) == bool(tokens)


def test_compose_services_are_healthy_and_store_the_demo_workers(kafka_site):
    services, running = read_compose(**TOKENS), {}
    for name in ("gateway", "consumer"):
        service = services[name]
        running[name] = start(kafka_site, service["command"], service["environment"])
        _, _, *check = service["healthcheck"]["test"]
        port = f":{running[name].port}"
        subprocess.run([sys.executable, *(a.replace(":6063", port) for a in check)], check=True)
    worker = services["leaking-worker"]
    arguments = [running["gateway"].url, *worker["command"][1:]]
    command = [sys.executable, *worker["entrypoint"][1:], *arguments]
    env = os.environ | worker["environment"]
    with (
        subprocess.Popen(command, env=env, stdin=subprocess.PIPE),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("STEPWATCH_TOKEN", TOKENS["STEPWATCH_ADMIN_TOKEN"])
        wait_until(lambda: stepwatch.query("FROM steps", url=running["consumer"].url).num_rows)


def test_manifests_are_valid_and_their_pods_pass_their_probes(kafka_site):
    manifests = read_manifests()
    for manifest in manifests:
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    [settings] = [m["data"] for m in manifests if m["kind"] == "ConfigMap"]
    urls = {}
    for pod in (
        m["spec"]["template"]["spec"] for m in manifests if "template" in m.get("spec", {})
    ):
        [container] = pod["containers"]
        assert pod["securityContext"]["runAsUser"] == 10001
        urls[container["name"]] = url = start(kafka_site, container["args"], settings | TOKENS).url
        for probe in (value for key, value in container.items() if key.endswith("Probe")):
            # The kubelet names the pod by its address, and has no token.
            path, host = probe["httpGet"]["path"], {"Host": "10.1.2.3:6063"}
            assert httpx.get(url + path, headers=host, trust_env=False).status_code == 200
    record = {"operation": "a", "start_time": 1.8e12, "duration_ms": 1}
    headers = {"Host": "stepwatch-gateway:6063"}
    for token, status in (("", 401), (TOKENS["STEPWATCH_PUBLISH_TOKEN"], 200)):
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        target = f"{urls['gateway']}/v1/operations?job=j"
        assert (
            httpx.post(target, json=record, headers=headers, trust_env=False).status_code == status
        )
