"""The Compose file's own commands, run as local processes."""

import json
import re
import stat

import httpx
import pytest
import yaml

from espalier import Client, RecommendRequest
from espalier.errors import Forbidden, Unauthenticated
from loadtest.stack import PROMETHEUS, ROOT, TRAINER, Stack, free_ports, wait_until

MONITORING = ROOT / "deploy/monitoring"
http = httpx.Client(timeout=60)
SHORT_RUN = "--users=7", "--p99-ms=inf", "--staleness=600"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("compose"), workers=1) as stack:
        stack.up(ESPALIER_DEMO_SIZE="300", ESPALIER_DEMO_EPOCHS="1")
        stack.trainer.start().until_healthy()
        yield stack


@pytest.fixture(scope="module")
def operator(stack):
    with Client(stack.workers[0].url(), stack.key("operator")) as client:
        yield client


def outcome(stack):
    return json.loads((stack.folder / "locust.json").read_text())


def catalog(client):
    return {item.id: (item.available, item.fields) for item in client.items(limit=1000).items}


def until_answered(stack, more):
    """Wait for so many more recommendations over each transport."""

    def counts():
        key = {"authorization": f"Bearer {stack.key('operator')}"}
        metrics = http.get(f"{stack.workers[0].url()}/metrics", headers=key).text
        series = r'_count{method="recommend",status="ok",transport="%s"} (\S+)'
        return [sum(map(float, re.findall(series % name, metrics))) for name in ("http", "grpc")]

    before = counts()
    wait_until(lambda: all(now >= then + more for now, then in zip(counts(), before, strict=True)), "load")


def test_the_generated_keys_guard_the_worker(stack):
    url = stack.workers[0].url()
    with Client(url) as stranger, pytest.raises(Unauthenticated):
        stranger.recommend(RecommendRequest())
    with Client(url, stack.key("storefront")) as storefront:
        assert len(storefront.recommend(RecommendRequest()).items) == 10
        with pytest.raises(Forbidden):
            storefront.write_items([{"id": "item-1", "available": False}])
    assert stat.S_IMODE((stack.folder / "demo/keys.json").stat().st_mode) == 0o600


def test_health_checks_pass_with_a_proxy_set(stack, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("no_proxy", "")
    assert stack.workers[0].is_healthy() and stack.builder.is_healthy()


def test_the_trainer_finds_the_store_and_waits_for_events(stack):
    counted = 'espalier_trainings_total{outcome="waiting"} 1.0'
    wait_until(lambda: counted in http.get(f"{stack.trainer.url(TRAINER)}/metrics").text, "a training")
    assert "the log holds no event" in stack.trainer.log.read_text()


def test_a_second_demo_job_keeps_the_keys(stack):
    key = stack.key("operator")
    assert stack.demo.start().wait() == 0
    assert stack.key("operator") == key


def test_the_worker_finds_redis_safe(operator):
    assert operator.status().warnings == []


def test_a_load_test_passes_and_puts_the_catalog_back(stack, operator):
    before, version = catalog(operator), operator.status().version
    locust = stack.start_locust(*SHORT_RUN, "--run-time=10m")
    wait_until(lambda: operator.status().version > version, "the builder to index a new item")
    until_answered(stack, 20)
    assert locust.stop() == 0, locust.log.read_text()
    assert set(outcome(stack)["calls"]) == {"http recommend", "grpc recommend", "http write"}
    assert catalog(operator) == before


def test_a_load_test_fails_on_wrong_answers_and_on_a_missed_threshold(stack, operator):
    ids = list(catalog(operator))
    operator.write_items([{"id": id, "available": False} for id in ids[::2]])
    locust = stack.start_locust(*SHORT_RUN, "--run-time=10m", "--p99-ms=-1", "RestUser", "GrpcUser")
    until_answered(stack, 1)
    operator.write_items([{"id": id, "available": True} for id in ids[::2]])  # Behind the ledger's back.
    until_answered(stack, 10)
    assert locust.stop() == 1
    faults = {fault.partition(":")[0] for fault in outcome(stack)["faults"]}
    assert faults == {"sold-out item", "http recommend", "grpc recommend"}


def test_a_load_test_ends_by_itself(stack):
    assert stack.start_locust(*SHORT_RUN, "--run-time=1s", "RestUser").wait(120) == 0


def test_every_query_names_real_series_and_runs_on_prometheus(stack, operator):
    url = stack.start_prometheus().url(PROMETHEUS)

    def query(expression):
        answer = http.get(f"{url}/api/v1/query", params={"query": expression}).raise_for_status()
        return answer.json()["data"]["result"]

    def is_scraped():
        operator.recommend(RecommendRequest())
        try:
            return len(query("count_over_time((up == 1)[1m:1s]) >= 3")) == 3
        except httpx.HTTPError:
            return False

    wait_until(is_scraped, "the worker, the builder and the trainer to be scraped")
    dashboard = json.loads((MONITORING / "grafana/dashboards/espalier.json").read_text())
    drawn = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    groups = yaml.safe_load((MONITORING / "prometheus/alerts.yml").read_text())["groups"]
    alerts = {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}

    assert [expression for expression in drawn if not query(expression)] == []
    # No call has failed, so the selector of failures is checked against the error table, in test_files.py.
    selectors = re.findall(r"\b(?:espalier_\w+|up\b)(?:\{[^~}]*\})?", " ".join(alerts.values()))
    assert [selector for selector in selectors if not query(selector)] == []
    holding = {name for name, expression in alerts.items() if query(expression)}
    assert holding <= {"EspalierSlow"}  # That one depends on the machine.
    loaded = http.get(f"{url}/api/v1/rules").json()["data"]["groups"]
    assert {rule["name"] for group in loaded for rule in group["rules"]} == set(alerts)
