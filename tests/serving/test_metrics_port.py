"""The metrics port of a builder or a trainer."""

import httpx

from espalier.cli.metrics_port import serve_metrics


def test_on_loopback_it_answers_only_to_a_loopback_name():
    url = f"http://127.0.0.1:{serve_metrics('127.0.0.1', 0)}/metrics"
    assert "python_info" in httpx.get(url).text
    assert httpx.get(url, headers={"host": "localhost:9100"}).status_code == 200
    assert httpx.get(url, headers={"host": "shop.example"}).status_code == 403
