"""Tiny checkpoints, imported and served."""

from functools import cache

import pyarrow as pa

from espalier.catalog.table import Catalog
from espalier.engine.recommend import recommend
from espalier.files import read_sids
from espalier.models.hf.importing import HeadOptions, import_checkpoint
from espalier.models.hf.model import Scoring
from espalier.models.hf.prompts import PromptFormat
from tests.support.checkpoints import Checkpoint
from tests.support.engine import ask, unsorted

ROUNDING = 2e-4
WINDOW = 5
HISTORIES = [["item-3", "item-39", "item-0"], [], [f"item-{i}" for i in range(9)], ["item-38"]]


def importer(tmp_path_factory):
    """What gives (checkpoint, model folder) for a kind of checkpoint, a head and how to score."""
    checkpoint_of = cache(lambda name: Checkpoint(name, tmp_path_factory.mktemp(name)))

    @cache
    def make(name, head="dense", **scoring):
        checkpoint, folder = checkpoint_of(name), tmp_path_factory.mktemp("model")
        sids = read_sids(checkpoint.sids_path)
        form = PromptFormat(history_length=WINDOW, **checkpoint.kind.form)
        heads = HeadOptions(head, calibration_states=200)
        arguments = sids.ids, sids.codes, sids.spellings, form, Scoring(**scoring), heads
        import_checkpoint(str(checkpoint.path), *arguments).model.save(folder)
        return checkpoint, folder

    return make


def serve(model, ids, given=None, device="cpu"):
    table = pa.table({"id": list(ids), "available": [True] * len(ids)})
    return unsorted(model, Catalog.from_arrow(table), model.place(table, given=given), device=device)


def pages(snapshot, histories=HISTORIES, **options):
    answers = recommend(snapshot, [ask(history, exclude_history=False, **options) for history in histories])
    for page in answers.pages:
        if isinstance(page, Exception):
            raise page
    return answers.pages


def assert_best(page, expected, k):
    """The page is the true best k, within its tolerance, and no score is understated."""
    slack = page.score_tolerance + ROUNDING
    assert page.certified
    assert len({item.id for item in page.items}) == k
    for item, rival in zip(page.items, sorted(expected.values(), reverse=True), strict=False):
        assert -ROUNDING <= item.score - expected[item.id] <= slack
        assert expected[item.id] >= rival - slack
