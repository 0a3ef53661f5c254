"""No container is started. Their own tools check the files, and their commands run as processes."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from fnmatch import fnmatch
from urllib.parse import urlsplit

import httpx
import kubernetes_validate
import pytest
import yaml

import stepwatch
from stepwatch.http.exposure import check_grpc, check_http
from stepwatch.settings import load
from tests.support.programs import ROOT, missing, wait_until

TOKENS = {"STEPWATCH_PUBLISH_TOKEN": "p" * 32, "STEPWATCH_ADMIN_TOKEN": "a" * 32}
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()
IMAGE_SETTINGS = dict(re.findall(r"(STEPWATCH_\w+)=(\S+)", DOCKERFILE))


def run_tool(name, *arguments, **env):
    tool = ROOT / ".tools" / "deploy" / "bin" / name
    if not tool.exists():
        missing(f"{name} is not installed: run `make deploy-tools`")
    return subprocess.check_output([tool, *arguments], cwd=ROOT, env=os.environ | env, text=True)


def read_compose(*profiles, **env):
    flags = [f"--profile={profile}" for profile in profiles]
    printed = run_tool("docker-compose", *flags, "config", "--format", "json", **env)
    return json.loads(printed)["services"]


def read_manifests(folder="deploy/kubernetes"):
    manifests = list(yaml.safe_load_all(run_tool("kustomize", "build", folder)))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    return manifests


def find(manifests, kind, name):
    [spec] = [m["spec"] for m in manifests if (m["kind"], m["metadata"]["name"]) == (kind, name)]
    return spec


def read_pod_variables(manifests, spec, ordinal=0):
    """What the kubelet would give the container, with the secrets that the runbook makes."""
    sources = {m["metadata"]["name"]: m["data"] for m in manifests if m["kind"] == "ConfigMap"}
    sources |= {"stepwatch-secrets": TOKENS, "stepwatch-lake": {"AWS_ACCESS_KEY_ID": "dummy"}}
    fields = {"metadata.labels['apps.kubernetes.io/pod-index']": str(ordinal)}
    [container] = spec["template"]["spec"]["containers"]
    variables = {}
    for source in container["envFrom"]:
        [reference] = source.values()
        variables |= sources[reference["name"]]
    for variable in container.get("env", []):
        variables[variable["name"]] = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
    return variables


def load_settings(command, variables):
    """As the service would at start, with its checks."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (IMAGE_SETTINGS | variables).items():
            patch.setenv(name, value)
        settings = load()
    # The loader passes over a variable whose name is misspelt.
    names = [k[10:].lower() for k, v in variables.items() if v and k.startswith("STEPWATCH_")]
    assert [name for name in names if not settings.was_given(name)] == []
    check_http(settings, lone_gateway=command == ["gateway"])
    check_grpc(settings)
    return settings


def start(site, command, variables):
    """With the file's settings, but for the addresses and the folder, which must be the test's."""
    load_settings(command, variables)
    variables = IMAGE_SETTINGS | {name: value for name, value in variables.items() if value}
    for name in ("HTTP", "GRPC", "DATA", "KAFKA", "KAFKA_REPLICATION"):
        variables.pop(f"STEPWATCH_{name}", None)
    return site.start(*command, env=variables)


def test_image_runs_as_the_manifests_user_from_files_that_exist():
    assert re.findall(r"^USER (\S+)", DOCKERFILE, re.MULTILINE) == ["10001"]
    for line in re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE):
        assert all((ROOT / source).exists() for source in line.split())


def test_image_can_publish_to_a_lake():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [extra] = re.findall(r"uv sync .*--extra (\S+)", DOCKERFILE)
    assert any(name.startswith("deltalake") for name in project["optional-dependencies"][extra])


@pytest.mark.parametrize("tokens", [{}, TOKENS], ids=["as it is", "with tokens"])
def test_compose_settings_pass_the_checks_at_start(tokens):
    services = read_compose("*", **tokens).values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    servers = [s for s in services if s.get("command") in (["gateway"], ["consumer"])]
    assert len(servers) == 6
    for server in servers:
        settings = load_settings(server["command"], server["environment"])
        assert bool(settings.admin_token) == bool(tokens)


def test_compose_without_a_profile_is_one_store_with_no_lake():
    services = read_compose()
    assert set(services) == {"kafka", "gateway", "consumer"}
    settings = load_settings(["consumer"], services["consumer"]["environment"])
    assert (settings.shards, settings.lake) == (1, None)


def test_compose_shards_know_each_other_and_leave_the_single_store_alone():
    services = read_compose("shards")
    single = load_settings(["consumer"], services["consumer"]["environment"])
    gateway = load_settings(["gateway"], services["shard-gateway"]["environment"])
    assert gateway.topic_prefix != single.topic_prefix
    names = [f"shard-{shard}" for shard in range(gateway.shards)]
    assert {name for name in services if re.fullmatch(r"shard-\d+", name)} == set(names)
    for shard, name in enumerate(names):
        settings = load_settings(services[name]["command"], services[name]["environment"])
        assert (settings.shard, settings.shards) == (shard, gateway.shards)
        assert settings.topic_prefix == gateway.topic_prefix
        assert list(settings.shard_urls) == [f"http://{other}:6063" for other in names]
        assert any(fnmatch(name, pattern) for pattern in settings.allowed_hosts)
    assert len({services[name]["volumes"][0]["source"] for name in ["consumer", *names]}) == 4


def test_compose_shards_have_the_s3_servers_keys_and_bucket():
    services = read_compose("shards", LAKE_SECRET_KEY="chosen")
    server, shard = services["s3"], services["shard-2"]["environment"]
    assert server["environment"].items() <= shard.items()
    assert shard["AWS_SECRET_ACCESS_KEY"] == "chosen"
    assert urlsplit(shard["AWS_ENDPOINT_URL"]).hostname == "s3"
    bucket = urlsplit(shard["STEPWATCH_LAKE"]).hostname
    assert f'create -name {bucket}"' in services["s3-bucket"]["command"][0]
    assert "-master.telemetry=false" in server["command"]
    assert "ports" not in server


def test_compose_services_are_healthy_and_store_the_demo_workers(kafka_site):
    services, running = read_compose("demo", **TOKENS), {}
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


def test_one_number_gives_the_shards_their_pods_and_addresses_and_routes_the_gateways(tmp_path):
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    file = tmp_path / "deploy" / "kubernetes-shards" / "kustomization.yaml"
    file.write_text(file.read_text().replace("STEPWATCH_SHARDS=3", "STEPWATCH_SHARDS=12"))
    manifests = read_manifests(file.parent)
    shards = find(manifests, "StatefulSet", "stepwatch-consumer")
    assert shards["replicas"] == 12
    headless = find(manifests, "Service", shards["serviceName"])
    assert headless["clusterIP"] == "None"
    for service in (headless, find(manifests, "Service", "stepwatch")):
        assert service["selector"] == shards["template"]["metadata"]["labels"]
    urls = [f"http://stepwatch-consumer-{i}.{shards['serviceName']}:6063" for i in range(12)]
    for ordinal in range(12):
        variables = read_pod_variables(manifests, shards, ordinal)
        settings = load_settings(["consumer"], variables)
        assert (settings.shard, settings.shards, list(settings.shard_urls)) == (ordinal, 12, urls)
        assert settings.lake
        assert "AWS_ACCESS_KEY_ID" in variables
    variables = read_pod_variables(manifests, find(manifests, "Deployment", "stepwatch-gateway"))
    assert load_settings(["gateway"], variables).shards == 12
    assert "AWS_ACCESS_KEY_ID" not in variables


def test_shard_0_gets_the_single_stores_volume_and_settings():
    before, after = read_manifests(), read_manifests("deploy/kubernetes-shards")
    single, shards = (find(m, "StatefulSet", "stepwatch-consumer") for m in (before, after))
    # A claim's name is made of its template's, the StatefulSet's, and the ordinal.
    claims = [[c["metadata"] for c in spec["volumeClaimTemplates"]] for spec in (single, shards)]
    assert claims == [[{"name": "store"}]] * 2
    assert "persistentVolumeClaimRetentionPolicy" not in single
    old, new = read_pod_variables(before, single), read_pod_variables(after, shards)
    assert old.items() <= new.items()
