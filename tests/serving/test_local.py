"""The in-process recommender, and `espalier recommend` over it."""

import json

import pytest
from typer.testing import CliRunner

from espalier.cli.main import build_app
from espalier.engine.messages import ExplainRequest, RecommendRequest
from espalier.errors import InvalidFilter, InvalidInput, LimitExceeded
from espalier.serving.local import Recommender
from tests.support.shop import trained_shop


@pytest.fixture(scope="module")
def recommender():
    return Recommender(trained_shop().model_path, trained_shop().items)


def ids(page):
    return [item.id for item in page.items]


def test_a_long_batch_keeps_its_order_and_each_refusal_its_place(recommender):
    requests = [RecommendRequest(history=[f"item-{number}"], k=3) for number in range(150)]
    requests[70], requests[149] = RecommendRequest(k=5000), RecommendRequest(filter="price <")
    answers = recommender.recommend_batch(requests)
    assert (type(answers[70]), type(answers[149])) == (LimitExceeded, InvalidFilter)
    for place in (0, 69, 71, 148):
        assert ids(answers[place]) == ids(recommender.recommend(requests[place]))


@pytest.mark.parametrize(
    "fields",
    [{"k": 0}, {"history": "item-1"}, {"history": [7]}, {"user_id": "u"}, {"params": {"a": object()}}],
)
def test_a_request_that_the_service_would_refuse_is_refused_here(recommender, fields):
    with pytest.raises(InvalidInput):
        recommender.recommend(RecommendRequest(**fields))


def test_explain_agrees_with_the_page(recommender):
    (best,) = recommender.recommend(RecommendRequest(k=1)).items
    assert recommender.explain(ExplainRequest(item_id=best.id)).score == pytest.approx(best.score, abs=1e-4)


def test_the_command_answers_line_for_line_as_windows_saves_a_file(recommender, tmp_path):
    lines = ['{"history": ["item-3"], "k": 2}', "", '{"k": "two"}', '{"candidates": []}']
    (path := tmp_path / "requests.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    shop = trained_shop()
    arguments = ["recommend", "--model", shop.model_path, "--items", shop.items_path, "--requests", path]
    result = CliRunner().invoke(build_app(["recommend"]), list(map(str, arguments)))
    page, refused, empty = map(json.loads, result.stdout.splitlines())
    assert [item["id"] for item in page["items"]] == ids(
        recommender.recommend(RecommendRequest(["item-3"], k=2))
    )
    assert (refused["error"]["code"], empty["items"]) == ("invalid", [])
    assert result.exit_code == 1 and "line 3" in result.stderr


def test_the_command_takes_events_and_a_goal(recommender, tmp_path):
    first, second = ids(recommender.recommend(RecommendRequest(k=2)))
    events = [{"item_id": first, "type": "dislike", "time": 1_740_830_400}]
    lines = [{"events": events, "exclude_history": False, "goal": "wish", "k": 1}, {"goal": "return"}]
    (path := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    shop = trained_shop()
    arguments = ["recommend", "--model", shop.model_path, "--items", shop.items_path, "--requests", path]
    result = CliRunner().invoke(build_app(["recommend"]), list(map(str, arguments)))
    page, refused = map(json.loads, result.stdout.splitlines())
    assert (page["items"][0]["id"], page["notices"]) == (second, ["goal_not_learned"])
    assert refused["error"]["field"] == "goal"
