"""`espalier demo --shoppers` keeps its made-up events away from real stores."""

from unittest import mock

import pytest

from espalier.api import workers
from espalier.cli import demo, simulation
from espalier.errors import Conflict, InvalidInput
from tests.trainer.processes import in_process


def test_the_store_is_a_temporary_one_whatever_the_environment_says(tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    monkeypatch.setenv("ESPALIER_REDIS", "redis://127.0.0.1:1/0")
    monkeypatch.setenv("ESPALIER_DATA_DIR", str(tmp_path / "real"))
    monkeypatch.setattr(demo, "_history", lambda _: [])
    monkeypatch.setattr(workers, "serve_workers", served := mock.Mock())
    with mock.patch("espalier.api.logs.configure"):
        in_process("demo", "--shoppers", "--folder", tmp_path, "--http-port", 0, "--grpc-port", 0)
    setup = served.call_args.args[0]
    assert setup.settings.redis is None and "espalier-simulated-" in setup.settings.data_dir
    assert setup.open_log.args[:2] == setup.open_histories.args[:2] == (setup.settings.data_dir, None)
    with pytest.raises(InvalidInput, match="cannot go with --prepare"):
        in_process("demo", "--shoppers", "--prepare", "--folder", tmp_path)


def test_no_shoppers_go_to_a_service_with_another_store(tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "stop_signal", mock.Mock())
    monkeypatch.setattr(simulation, "Client", clients := mock.MagicMock())
    clients.return_value.__exit__.return_value = False
    client = clients.return_value.__enter__.return_value
    client.versions.return_value.data_dir = str(tmp_path / "real")
    with pytest.raises(Conflict, match="not the demo's own"):
        simulation.simulate("http://127.0.0.1:1", str(tmp_path / "simulated"), mock.Mock())
    assert [call[0] for call in client.method_calls] == ["versions"]
