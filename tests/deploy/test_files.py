"""What can be checked of the deployment files without running them."""

import json
import os
import re
import subprocess
from contextlib import closing

import kubernetes_validate
import pytest
import yaml
from typer.main import get_command

from espalier.api.problems import TABLE
from espalier.cli.main import build_app
from espalier.errors import StoreUnavailable
from espalier.feed.redis_client import RedisClient
from loadtest.stack import ROOT, compose_services, free_ports, image, program, wait_until

PROMETHEUS = ROOT / "deploy/monitoring/prometheus"
GRAFANA = ROOT / "deploy/monitoring/grafana"
PASSWORD = "5ec2e7"


def run(name, *arguments):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def manifests(*folders):
    built = [each for name in folders for each in yaml.safe_load_all(run("kustomize", "build", ROOT / name))]
    return {(each["kind"], each["metadata"]["name"]): each for each in built}


def pods(built):
    return {
        name: each["spec"]["template"]
        for (_, name), each in built.items()
        if "template" in each.get("spec", {})
    }


def variables_of(container):
    """Its variables as the kubelet sets them, where the secret `redis` holds PASSWORD."""
    variables = {}
    for each in container.get("env", []):
        if "valueFrom" in each:
            assert each["valueFrom"] == {"secretKeyRef": {"name": "redis", "key": "password"}}
        variables[each["name"]] = expanded(each.get("value", PASSWORD), variables)
    return variables


def expanded(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], text)


@pytest.fixture(scope="module", params=["base", "gpu"])
def cluster(request):
    return manifests(f"deploy/kubernetes/{request.param}", "deploy/monitoring")


def test_compose_publishes_only_on_loopback_and_never_redis():
    services = compose_services()
    published = {
        name: {port["host_ip"] for port in each["ports"]}
        for name, each in services.items()
        if "ports" in each
    }
    assert published == {name: {"127.0.0.1"} for name in ("worker", "prometheus", "grafana")}
    assert services["redis"]["network_mode"] == "none"
    assert all(each["read_only"] for each in services.values())
    assert [name for name, each in services.items() if "profiles" in each] == ["locust"]


def test_only_the_services_that_use_redis_mount_its_socket():
    services = compose_services()
    mounts = {
        name: volume
        for name, each in services.items()
        for volume in each["volumes"]
        if volume["source"] == "feed" and name != "redis"
    }
    assert mounts.keys() == {"worker", "builder", "trainer"}
    for name, volume in mounts.items():
        assert volume["read_only"]
        assert services[name]["environment"]["ESPALIER_REDIS"] == f"unix://{volume['target']}/redis.sock"


def test_the_gpu_override_changes_only_the_worker():
    plain, gpu = compose_services(), compose_services("docker-compose.gpu.yml")
    assert [name for name in plain if plain[name] != gpu[name]] == ["worker"]
    assert gpu["worker"]["build"]["target"] == "cuda"
    assert gpu["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.parametrize("target", ["cpu", "cuda", "loadtest"])
def test_no_image_runs_as_root(target):
    assert image(target)["USER"] == "10001:10001"


def test_the_build_context_holds_what_the_dockerfile_copies():
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert set(" ".join(copies).split()) == set(allowed)
    assert all((ROOT / name).exists() for name in allowed)


def test_prometheus_accepts_its_files_and_the_alerts_pass_their_tests():
    run("promtool", "check", "config", PROMETHEUS / "prometheus.yml")
    run("promtool", "test", "rules", PROMETHEUS / "alerts.test.yml")


def test_every_alert_is_tested_and_documented():
    alerts, tests, page = (
        set(re.findall(r"\bEspalier[A-Z]\w+", path.read_text()))
        for path in (PROMETHEUS / "alerts.yml", PROMETHEUS / "alerts.test.yml", ROOT / "docs/operations.md")
    )
    assert alerts == tests == page


def test_the_error_alert_counts_every_fault_of_ours():
    (counted,) = re.findall(r'status=~"(.*?)"', (PROMETHEUS / "alerts.yml").read_text())
    assert set(counted.split("|")) == {code for code, row in TABLE.items() if row.http >= 500}


def test_the_dashboard_uses_the_provisioned_source():
    (source,) = yaml.safe_load((GRAFANA / "datasources/prometheus.yml").read_text())["datasources"]
    panels = json.loads((GRAFANA / "dashboards/espalier.json").read_text())["panels"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}


def test_manifests_fit_the_kubernetes_schemas(cluster):
    for manifest in cluster.values():
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    assert "Secret" not in {kind for kind, _ in cluster}


def test_services_and_budgets_find_their_pods(cluster):
    by_label = {pod["metadata"]["labels"]["app"]: pod["spec"] for pod in pods(cluster).values()}
    for service in (each["spec"] for (kind, _), each in cluster.items() if kind == "Service"):
        (container,) = by_label[service["selector"]["app"]]["containers"]
        assert {port["targetPort"] for port in service["ports"]} <= {
            port["name"] for port in container["ports"]
        }
    assert (
        cluster["PodDisruptionBudget", "worker"]["spec"]["selector"]
        == cluster["Deployment", "worker"]["spec"]["selector"]
    )
    assert cluster["Service", "espalier-grpc"]["spec"]["clusterIP"] == "None"


def test_prometheus_looks_up_headless_services(cluster):
    for job in yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())["scrape_configs"]:
        (lookup,) = job["dns_sd_configs"]
        service = cluster["Service", *lookup["names"]]["spec"]
        assert (service["clusterIP"], service["ports"][0]["port"]) == ("None", lookup["port"])


def test_probes_and_scrapes_use_the_port_that_has_neither_keys_nor_tls(cluster):
    (worker,) = pods(cluster)["worker"]["spec"]["containers"]
    probed = {worker[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "liveness", "readiness")}
    (scraped,) = cluster["Service", "worker"]["spec"]["ports"]
    (port,) = [each["containerPort"] for each in worker["ports"] if {each["name"]} == probed]
    assert scraped["port"] == port and f"--metrics-port={port}" in worker["args"]


def test_the_clusters_redis_admits_only_those_with_its_password(tmp_path):
    containers = {
        name: pod["spec"]["containers"][0] for name, pod in pods(manifests("deploy/kubernetes/base")).items()
    }
    variables, (port,) = variables_of(containers["redis"]), free_ports(1)
    name, *flags = [expanded(word, variables) for word in containers["redis"]["args"]]
    flags[flags.index("/data")] = tmp_path
    here = "--bind", "127.0.0.1", "--port", str(port)
    cli, *check = containers["redis"]["readinessProbe"]["exec"]["command"]
    probe = [program(cli), "-p", str(port), *check]
    with subprocess.Popen([program(name), *flags, *here]) as server:
        try:
            wait_until(lambda: subprocess.run(probe, env=os.environ | variables).returncode == 0, "Redis", 30)
            for pod in ("worker", "builder", "trainer"):
                url = variables_of(containers[pod])["ESPALIER_REDIS"].replace(
                    "redis:6379", f"127.0.0.1:{port}"
                )
                with closing(RedisClient(url, "--redis", False, "espalier")) as client:
                    assert client.check() == []
            stranger = RedisClient(f"redis://127.0.0.1:{port}", "--redis", False, "espalier")
            with closing(stranger), pytest.raises(StoreUnavailable, match=r"(?i)auth"):
                stranger.call("PING")
        finally:
            server.kill()


def test_the_network_policy_admits_every_pod_that_is_given_redis(cluster):
    (rule,) = cluster["NetworkPolicy", "redis"]["spec"]["ingress"]
    (admitted,) = rule["from"][0]["podSelector"]["matchExpressions"]
    users = {
        pod["metadata"]["labels"]["app"]
        for pod in pods(cluster).values()
        if "ESPALIER_REDIS" in variables_of(pod["spec"]["containers"][0])
    }
    assert users == set(admitted["values"]) - {"producer"}


def test_the_documented_secret_holds_no_variable_that_points_into_the_operators_home():
    (pattern,) = re.findall(r"'(\^\(AWS_.*?)'", (ROOT / "docs/operations.md").read_text())
    needed = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "ESPALIER_DATA_DIR"]
    local = ["AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"]
    assert [name for name in needed + local if re.search(pattern, f"{name}=x")] == needed


@pytest.mark.parametrize("pod", ["worker", "builder", "trainer"])
def test_the_command_line_accepts_what_a_pod_gives_it(cluster, pod):
    (container,) = pods(cluster)[pod]["spec"]["containers"]
    settings = cluster["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
    variables = settings | variables_of(container)
    variables = {name: value for name, value in variables.items() if name.startswith("ESPALIER_")}
    name, *flags = container["args"]
    command = get_command(build_app([name])).commands[name]
    known = {option.envvar: option.name for option in command.params}
    defaults = {known[variable]: value for variable, value in variables.items()}
    assert command.make_context(name, flags, default_map=defaults).params["data_dir"].startswith("s3://")
