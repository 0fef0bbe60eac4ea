"""`espalier train` and `espalier eval`, on files."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
from typer.testing import CliRunner

from espalier.cli.main import build_app
from espalier.errors import InvalidInput
from espalier.files import write_items
from espalier.models.folder import load_model
from espalier.training.synthetic import make_shop
from tests.support.forked import Forked
from tests.support.logs import make_typed_shop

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
    assert not result["copy"]
    assert result["recall@10"] == result["seen_filtered"]["model"]["recall@10"]
    for name in (f"{metric}@{k}" for metric in ("recall", "ndcg") for k in (1, 5, 10, 20)):
        assert result["intervals"][name][0] < result[name] < result["intervals"][name][1]
    for table in (result["seen_filtered"], result["seen_kept"]):
        assert table["model"]["ndcg@10"] > table["item_to_item"]["ndcg@10"] > table["popularity"]["ndcg@10"]


def test_a_model_that_knows_the_newest_events_is_not_tested_on_them():
    result = run(f"eval --model model {FILES} --split time --sample 200")
    assert "the newest tenth of all events: 200 events" in result.stdout
    assert "those of a copy" in result.stdout


def test_last_orders_and_goals_are_tested_with_repeats_allowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyarrow.csv.write_csv(make_typed_shop(users=80).events, "events.csv")
    run("train --events events.csv --out model --split basket --epochs 1")
    line = "eval --events events.csv --model model"
    orders = json.loads(run(f"{line} --json").stdout)
    kept = orders["seen_kept"]
    assert (orders["split"], orders["users"], orders["copy"]) == ("basket", 80, False)
    assert orders["events"] > 2 * orders["users"]
    assert orders["recall@10"] == kept["model"]["recall@10"] > orders["seen_filtered"]["model"]["recall@10"]
    assert (
        kept["own_counts"]["recall@10"] > kept["bestsellers"]["recall@10"] > kept["popularity"]["recall@10"]
    )

    # Orders follow the last carts, and the model has learned some of them.
    carts = run(f"{line} --goal add_to_cart").stdout
    assert "last order, of type cart" in carts
    assert "those of a copy" in carts
    assert carts.index("Seen items not filtered") < carts.index("Seen items filtered")


def test_noise_scores_as_noise_however_it_was_trained_and_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    items = np.random.default_rng(0).integers(300, size=1200)
    rows = [f"u{row // 6},v{row // 6},p{item}" for row, item in enumerate(items)]
    Path("noise.csv").write_text("\n".join(["user,visitor,item", *rows]))
    run("train --events noise.csv --out whole --epochs 5")
    refresh = run("train --events noise.csv --out refreshed --from whole --holdout --epochs 1")
    assert "recall" not in refresh.stdout + refresh.stderr
    for flags in ("--model whole", "--model whole --user-column visitor", "--model refreshed"):
        result = json.loads(run(f"eval --events noise.csv --json {flags}").stdout)
        assert result["copy"]
        assert result["recall@10"] < 0.08  # Chance is 0.034.


def test_a_copy_has_the_content_of_its_model_though_no_item_file_is_given():
    without, given = (
        json.loads(run(f"eval --model model {files} --split time --json").stdout)
        for files in ("--events events.csv", FILES)
    )
    assert without["ndcg@10"] == pytest.approx(given["ndcg@10"], rel=0.1)


def test_the_item_column_that_matches_the_events_is_named(tmp_path):
    items = tmp_path / "items.csv"
    items.write_text("ID,SKU,title\n" + "".join(f"{500 + n},item-{n},thing {n}\n" for n in range(300)))
    files = f"--events events.csv --items {items}"
    train = f"train {files} --out {tmp_path / 'new'} --epochs 1"
    for line in (train, f"{train} --from model", f"{train} --id-column ID", f"eval {files} --model model"):
        with pytest.raises(InvalidInput, match=r"match 0% of the events.* pass --id-column SKU"):
            run(line)
    assert "300 items" in run(f"{train} --id-column SKU").stdout


def test_files_that_hardly_match_are_refused(tmp_path):
    other, events = tmp_path / "other.csv", tmp_path / "events.csv"
    other.write_text("id,sid\nitem-299,1 2\nx,3 4\n")
    events.write_text("user,item\nu,501\nu,502\n")
    train = f"train --out {tmp_path / 'new'} --events"
    for line, cause in {
        f"{train} events.csv --items {other}": "name the columns that agree",
        f"{train} events.csv --sids {other}": "other.csv knows the item of [01]% of the events",
        f"{train} {events} --from model": "model knows the item of 0% of the events",
        f"eval --events {events} --model model": "model knows the item of 0% of the events",
    }.items():
        with pytest.raises(InvalidInput, match=cause):
            run(line)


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
        (f"eval {FILES} --model model --unseen", "is for imported models"),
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


def interrupt_training(out):
    arguments = shlex.split(f"espalier train {FILES} --epochs 10000 --out {out}")
    with Forked(arguments, stderr=subprocess.PIPE) as training:
        assert any(line.startswith("epoch 2/") for line in training.stderr)
        training.send_signal(signal.SIGINT)
        assert training.wait(120) == 130
        return training.stderr.read()


def test_an_interrupted_run_keeps_its_best_model(tmp_path):
    errors = interrupt_training(tmp_path / "model")
    epoch = load_model(tmp_path / "model").record["epoch"]
    assert f"holds the best model so far, from epoch {epoch}." in errors
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_only_a_finished_run_replaces_a_model(folder, tmp_path):
    out = shutil.copytree(folder / "model", tmp_path / "model")
    before = load_model(out).record
    assert f"{out}.unfinished holds the best model so far" in interrupt_training(out)
    assert load_model(out).record == before
    run(f"train {FILES} --from {out}.unfinished --out {out} --epochs 1")
    assert load_model(out).record["settings"]["epochs"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_catalog_alone_gives_a_model_that_is_tested_as_it_is():
    assert "300 items and no events" in run("train --items items.csv --out bare --epochs 1").stdout
    result = json.loads(run(f"eval --model bare {FILES} --json").stdout)
    assert not result["copy"] and result["recall@10"] > 2 * 10 / 300
