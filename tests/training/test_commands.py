"""`espalier train` and `espalier eval`, on files."""

import json
import shlex
import signal
import subprocess
import sys

import pyarrow.csv
import pytest
from typer.testing import CliRunner

from espalier.catalog.files import write_items
from espalier.cli.main import build_app
from espalier.errors import InvalidInput
from espalier.models.folder import load_model
from espalier.training.synthetic import make_shop

FILES = "--events events.csv --items items.csv"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A shop's files, and `model`, trained on them with --holdout."""
    folder, shop = tmp_path_factory.mktemp("shop"), make_shop(items=300, users=600)
    write_items(shop.items, folder / "items.csv")
    pyarrow.csv.write_csv(shop.events, folder / "events.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert "Wrote model: 300 items" in run(f"train {FILES} --out model --holdout --epochs 4").stdout
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def run(line):
    arguments = shlex.split(line)
    return CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False)


def evaluated(flags):
    return json.loads(run(f"eval --model model {FILES} --json {flags}").stdout)


def test_the_model_beats_both_baselines():
    result = evaluated("")
    assert (result["events"], result["items"], result["warnings"], result["certified"]) == (600, 300, [], 1)
    assert result["recall@10"] == result["seen_filtered"]["model"]["recall@10"]
    for name in (f"{metric}@{k}" for metric in ("recall", "ndcg") for k in (1, 5, 10, 20)):
        assert result["intervals"][name][0] < result[name] < result["intervals"][name][1]
    for table in (result["seen_filtered"], result["seen_kept"]):
        assert table["model"]["ndcg@10"] > table["item_to_item"]["ndcg@10"] > table["popularity"]["ndcg@10"]


def test_testing_on_trained_events_warns():
    result = run(f"eval --model model {FILES} --split time --sample 200")
    assert "the newest tenth of all events: 200 events" in result.stdout
    assert "warning: the model was trained on about" in result.stderr


def test_cold_items_are_ranked_by_a_model_that_never_saw_them():
    result = evaluated("--cold 0.1")
    table = result["seen_filtered"]
    assert (result["items"], result["warnings"]) == (30, [])
    assert min(table["model"]["recall@1"], table["tf_idf"]["recall@1"]) > 3 / result["items"]


def test_the_report_has_its_charts_and_keeps_a_name_as_text(folder):
    (folder / "<b>").mkdir()
    load_model(folder / "model").save(folder / "<b>")
    result = json.loads(
        run(f"eval --model '<b>' {FILES} --sample 50 --report report.html --json --half").stdout
    )
    page = (folder / "report.html").read_text("utf-8")
    assert page.count("<svg") == 5
    assert all(text in page for text in ("Evaluation of &lt;b&gt;", "Code use", f"{result['recall@10']:.4f}"))
    assert result["beams"][-1]["certified"] == 1
    assert result["half"]["same_items"] > 0.95


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --events events.csv --out .", "holds files that are not part of a model"),
        ("train --events events.csv --out new --cold 0.02", "needs --items"),
        ("train --events events.csv --out new --device tpu", "no device 'tpu'"),
        ("train --events events.csv --out new --from model --sids s.json", "cannot go with --sids"),
        ("train --events events.csv --out new --from nowhere", "not a model folder"),
        (f"train {FILES} --out new --cold 2", "between 0 and 1"),
        (f"train {FILES} --out new --text-columns titel", "did you mean 'title'"),
        (f"train {FILES} --out new --text-columns price", "must be text or a list"),
        (f"train {FILES} --out new --embedding-column title", "is not 4 numbers"),
        (f"eval {FILES} --model model --report events.csv", "takes an .html file"),
        (f"eval {FILES} --model model --user-column time", "nothing to test"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(folder, line, cause):
    before = set(folder.iterdir())
    with pytest.raises(InvalidInput, match=cause) as refusal:
        run(line)
    assert "\n" not in str(refusal.value)
    assert set(folder.iterdir()) == before


def test_a_signal_waits_for_a_save_under_way_and_raises_nothing():
    script = """
import signal
from espalier.cli.interrupts import Interrupts

with Interrupts() as interrupts:
    try:
        with interrupts.held():
            signal.raise_signal(signal.SIGTERM)
            interrupts.farewell = "saved"
    finally:
        print("unwound", flush=True)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (130, "", "saved\n")


def test_an_interrupted_run_keeps_its_best_model(tmp_path):
    arguments = shlex.split(f"-m espalier train {FILES} --epochs 10000 --out {tmp_path / 'model'}")
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as training:
        try:
            assert any(line.startswith("epoch 2/") for line in training.stderr)
            training.send_signal(signal.SIGINT)
            errors = training.communicate(timeout=120)[1]
        finally:
            training.kill()
    epoch = load_model(tmp_path / "model").record["epoch"]
    assert f"holds the best model so far, from epoch {epoch}." in errors
    assert training.returncode == 130
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
