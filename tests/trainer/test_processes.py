"""The trainer as a command and as a child of `serve`, over the real event log."""

import os
import signal

import httpx
import pyarrow.parquet as pq

from espalier.engine.messages import RecommendRequest
from espalier.events.messages import Event
from espalier.trainer.records import Outcome, Records
from espalier.versions.folder import VersionFolder
from tests.inventory.workers import eventually
from tests.support.forked import espalier
from tests.support.server import Server
from tests.trainer.processes import in_process
from tests.trainer.shop import ITEMS, NEW_TASTE, OLD_TASTE, events


def sent(table, **fields):
    return [Event(row["user"], row["item"], row["time"], **fields) for row in table.to_pylist()]


def test_the_command_says_what_it_lacks_and_makes_no_store(tmp_path):
    for flags, cause in (
        ([], "give --every"),
        (["--every", "24"], "not a period"),
        (["--once"], "no embedded"),
    ):
        done = espalier("trainer", "--data-dir", tmp_path / "data", *flags)
        assert done.returncode == 1 and done.stderr.startswith("error: ") and cause in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_shop_with_no_log_improves_as_events_arrive_though_its_trainer_is_killed(tmp_path, monkeypatch):
    items, model, folder = (
        tmp_path / "items.parquet",
        tmp_path / "model",
        VersionFolder(str(tmp_path / "data")),
    )
    pq.write_table(ITEMS, items)
    in_process("train", "--items", items, "--epochs", 1, "--out", model)
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    flags = "--model", model, "--items", items, "--train-every", "1s"

    def liked():
        return sum(int(item.id[5:]) in NEW_TASTE for item in client.recommend(RecommendRequest()).items)

    with (
        Server(tmp_path, *flags) as server,
        server.client() as client,
    ):
        assert "holds no event" in server.wait_for("training")["cause"] and liked() <= 5
        (trainer,) = server.pids("trainer")
        assert os.getpriority(os.PRIO_PROCESS, trainer) > os.getpriority(os.PRIO_PROCESS, server.pids()[0])
        erased = events(OLD_TASTE, 5, days_ago=3, user="erased")
        client.add_events(sent(erased) + sent(events(OLD_TASTE, 50, days_ago=4), type="dislike"))
        client.erase_user(erased["user"][0].as_py())
        client.add_events(sent(events(NEW_TASTE, 500, days_ago=2)))

        eventually(lambda: Records.read(folder).trainings)
        os.kill(trainer, signal.SIGKILL)
        assert liked() <= 5
        eventually(lambda: Records.read(folder).trainings[-1].outcome is Outcome.PUBLISHED)
        killed, published = Records.read(folder).trainings
        assert (killed.outcome, published.events) == (Outcome.UNFINISHED, 500)
        eventually(lambda: client.status().version == published.version)
        assert liked() >= 8
        counted = 'espalier_trainings_total{outcome="published"} 1.0'
        eventually(lambda: counted in httpx.get(f"{server.url}/metrics", trust_env=False).text)
        assert server.stop() == 0
    assert list(temporary.iterdir()) == []
