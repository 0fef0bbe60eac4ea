"""Experiments on two real workers that share Redis, over both transports and the command line."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from espalier import Arm, EspalierError, Event, ExplainRequest, NewExperiment, RecommendRequest
from espalier.cli.experiments import start
from espalier.engine.messages import Boost, Cap, Slot
from espalier.errors import InvalidInput
from espalier.versions.folder import VersionFolder
from tests.inventory.workers import eventually
from tests.support.forked import espalier
from tests.support.redis import RedisServer
from tests.support.server import Server
from tests.support.shop import trained_shop
from tests.support.transports import Grpc, Http, refusal

USERS = [f"u{number}" for number in range(30)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with RedisServer(folder / "redis") as redis:
        shared = "--redis", redis.url, "--data-dir", folder / "data"
        with Server.of(trained_shop(), folder / "a", *shared) as a, Server(folder / "b", *shared) as b:
            yield SimpleNamespace(a=a, b=b, folder=folder, store=VersionFolder(str(folder / "data")))


def pages(server, placement, **fields):
    with server.client() as client:
        return client.recommend_batch(
            [RecommendRequest(user_id=user, placement=placement, **fields) for user in USERS]
        )


def in_step(fleet):
    with fleet.a.client() as a, fleet.b.client() as b:
        eventually(lambda: a.status().version == b.status().version)


def command(server, *arguments):
    return espalier("experiments", *arguments, "--url", server.url)


@pytest.mark.parametrize("transport", [Http, Grpc])
def test_an_arms_rules_reach_its_users_and_its_results_count_what_followed(fleet, transport):
    name = placement = f"rules-{transport.name}"
    rules = {
        "boosts": [{"filter": "price < 20", "factor": 3}],
        "slots": [{"filter": "id = 'item-8'", "positions": [2]}],
    }
    with closing(transport(fleet.a)) as api, fleet.b.client() as other:
        other.write_items([{"id": "item-8", "available": True, "price": 30}])
        api.call(
            "start_experiment",
            name=name,
            placement=placement,
            arms=[{"name": "same"}, {"name": "ruled", **rules}],
        )
        assert name in [each.name for each in other.experiments()]
        in_step(fleet)
        shown = pages(fleet.a, placement, boosts=[Boost("price < 20", 2)], fields=["price"])
        assert {page.arm for page in shown} == {"same", "ruled"}
        assert len({page.recommendation_id for page in shown}) == len(USERS)
        for page in shown:
            cheap = {item.boost for item in page.items if item.fields["price"] < 20}
            assert (page.experiment, cheap) == (name, {6 if page.arm == "ruled" else 2})
            assert (page.items[1].source == "slot") == (page.arm == "ruled")
        ruled = next(user for user, page in zip(USERS, shown, strict=True) if page.arm == "ruled")
        cheap = next(item.id for item in shown[0].items if item.fields["price"] < 20)
        assert other.explain(ExplainRequest(user_id=ruled, placement=placement, item_id=cheap)).boost == 3
        outside = [
            api.call("recommend", placement=placement),
            api.call("recommend", user_id="u1", placement="x"),
        ]
        assert [(page.get("arm"), len(page["recommendation_id"])) for page in outside] == [(None, 24)] * 2

        page = shown[USERS.index(ruled)]
        other.add_events(
            [Event(ruled, page.items[0].id, type="view", recommendation_id=page.recommendation_id)]
        )
        other.add_events([Event(ruled, page.items[0].id, type="purchase", value=12.5)])
        counted = [
            [float(arm[field]) for field in ("users", "clicks", "purchases", "value")]
            for arm in api.call("get_experiment", name=name)["arms"]
        ]
        users = sum(page.arm == "ruled" for page in shown)
        assert counted == [[len(USERS) - users, 0, 0, 0], [users, 1, 1, 12.5]]
        (row,) = [
            row
            for row in api.call("get_report", days=2)["rows"]
            if row.get("placement") == placement and int(row["clicks"])
        ]
        assert (row["shelf"], int(row["purchases"]), row["value"]) == ("for_you", 1, 12.5)

        api.call("stop_experiment", name=name)
        assert {page.arm for page in pages(fleet.a, placement)} == {None}
        assert refusal(api, "stop_experiment", name=name).code == "conflict"
        other.erase_user(ruled)
        assert other.experiment(name).arms[1].value == 12.5  # As it stood at the stop.


def test_users_keep_their_arms_and_arms_their_models_until_one_is_promoted(fleet, tmp_path):
    rival = trained_shop(1).model_path
    started = command(fleet.a, "start", "--name", "models", "--placement", "home", "--model", rival)
    assert started.returncode == 0, started.stderr
    in_step(fleet)

    def seen(server):
        return [(page.arm, [(item.id, item.score) for item in page.items]) for page in pages(server, "home")]

    for user in USERS:
        with fleet.a.client() as client:
            client.erase_user(user)
    before = seen(fleet.a)
    assert len({str(each) for each in before}) == 2 and seen(fleet.b) == before
    with fleet.a.client() as client:
        for number in range(7):  # More models and versions than retention keeps.
            trained_shop().model.changed(record={"copy": number}).save(tmp_path / str(number))
            client.publish(fleet.store.add_model(tmp_path / str(number)))
        fleet.b.stop()
        fleet.b.fresh = True  # With a hash seed of its own, as on another host.
        fleet.b.start()
        assert seen(fleet.a) == seen(fleet.b) == before

        gone = list({each[0][0] for _, each in before})
        position = client.write_items([{"id": id, "available": False} for id in gone])
        after = pages(fleet.b, "home", min_feed_position=position)
        assert not {item.id for page in after for item in page.items} & set(gone)

        assert "running" in command(fleet.a, "list").stdout
        with ThreadPoolExecutor(1) as thread:
            stopping = thread.submit(command, fleet.a, "stop", "models", "--promote", "new")
            while not stopping.done():
                assert not [
                    page
                    for page in pages(fleet.a, "home") + pages(fleet.b, "home")
                    if isinstance(page, Exception)
                ]
        assert stopping.result().returncode == 0
        assert client.status().model == fleet.store.add_model(rival)
        assert client.experiment("models").verdict in command(fleet.a, "show", "models").stdout
        client.rollback()


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{\n"name": "é",\n}\n', r"new\.json, line 3: .*trailing comma"), ("", r"new\.json: ")],
)
def test_a_file_that_is_not_json_is_refused_with_its_name_and_line(tmp_path, text, cause):
    (path := tmp_path / "new.json").write_text(text, "utf-8-sig")
    with pytest.raises(InvalidInput, match=cause):
        start(path)


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"name": "other"}, "conflict", "is running on the placement"),
        ({"name": "TAKEN", "placement": "x"}, "conflict", "choose another name"),
        ({"name": "../up"}, "invalid", "ASCII letters, digits.*name"),
        ({"name": "other", "placement": "home "}, "invalid", "a space at one end"),
        ({"name": "other", "placement": "console"}, "invalid", "the console's own"),
        ({"arms": [Arm("a")]}, "invalid", "arms"),
        ({"arms": [Arm("a"), Arm("a")]}, "invalid", "one name"),
        ({"arms": [Arm("a"), Arm("b", 0)]}, "invalid", "weight"),
        ({"arms": [Arm("a"), Arm("b", model="../x")]}, "not_found", "no model"),
        ({"arms": [Arm("a"), Arm("b", slots=[Slot("colour =", [1])])]}, "invalid_filter", r"arms\[1\]"),
        ({"arms": [Arm("a"), Arm("b", caps=[Cap("nothing", 1)])]}, "invalid", r"arms\[1\]"),
    ],
)
def test_a_bad_experiment_is_refused(fleet, change, code, cause):
    fields = {"name": "taken", "placement": "cart", "arms": [Arm("a"), Arm("b")]}
    with fleet.a.client() as client:
        if "taken" not in [each.name for each in client.experiments()]:
            client.start_experiment(NewExperiment(**fields))
        version = client.status().version
        with pytest.raises(EspalierError, match=cause) as refused:
            client.start_experiment(NewExperiment(**fields | change))
        assert (refused.value.code, client.status().version) == (code, version)


def test_an_experiment_starts_from_a_file_as_an_editor_saves_it(fleet, tmp_path):
    path, arms = tmp_path / "sale.json", [{"name": "control"}, {"name": "café", "goal": "purchase"}]
    path.write_text(
        json.dumps({"name": "sale", "placement": "sale", "arms": arms}, ensure_ascii=False), "utf-8-sig"
    )
    assert "café" in command(fleet.a, "start", path).stdout
    assert {tuple(page.notices) for page in pages(fleet.a, "sale") if page.arm == "café"} == {
        ("goal_not_learned",)
    }
    assert "has no arm named" in command(fleet.a, "stop", "sale", "--promote", "cafe").stderr
