"""The whole circle on real processes: shoppers, the log, the trainer, an experiment and its promotion."""

import threading
from concurrent.futures import ThreadPoolExecutor

from espalier.cli.shoppers import PLACEMENT, Shoppers
from espalier.engine.messages import RecommendRequest
from espalier.versions.messages import Arm, NewExperiment
from tests.inventory.workers import eventually
from tests.support.forked import espalier
from tests.support.redis import RedisServer
from tests.support.server import Server
from tests.support.shop import trained_shop


def share_liked(client, shoppers):
    """Of the pages that follow one liked item of each category."""
    return sum(
        item.id in liked
        for liked in shoppers.liked.values()
        for item in client.recommend(RecommendRequest(history=liked[:1])).items
    ) / (10 * len(shoppers.liked))


def test_the_trainer_follows_a_shift_of_taste_and_an_experiment_proves_it(tmp_path):
    with (
        RedisServer(tmp_path / "redis", durable=False) as redis,
        Server.of(trained_shop(), tmp_path, "--redis", redis.url, "--workers", 2) as server,
        server.client() as client,
    ):

        def shop_and_train(visits):
            for _ in range(visits):
                shoppers.visit()
            done = espalier("trainer", "--once", "--redis", redis.url, "--data-dir", tmp_path / "data")
            assert done.stdout.startswith("Published model"), done.stdout + done.stderr
            version = client.versions().versions[0]
            eventually(lambda: client.status().version == version.number)
            return version.model

        shoppers = Shoppers(client)
        old = shop_and_train(450)
        assert share_liked(client, shoppers) > 0.6
        shoppers.shift_taste()
        assert share_liked(client, shoppers) < 0.3
        new = shop_and_train(450)
        assert share_liked(client, shoppers) > 0.6

        assert client.rollback().model == old  # So that the promotion changes what is served.
        arms = [Arm("old", model=old), Arm("new", model=new)]
        client.start_experiment(NewExperiment("simulated-taste", PLACEMENT, arms))
        for _ in range(20):
            for _ in range(150):
                shoppers.visit()
            if (results := client.experiment("simulated-taste")).winner:
                break
        assert results.winner == "new" and results.balanced, results.verdict
        assert results.arms[1].lift.purchases.low > 0
        assert sum(row.purchases for row in client.report().rows if row.placement == PLACEMENT) > 0

        done, pages = threading.Event(), []

        def ask(number):
            with server.client() as own:
                while not done.is_set():
                    user = f"simulated-{(len(pages) + number) % 100}"
                    pages.append(own.recommend(RecommendRequest(user_id=user, placement=PLACEMENT)))

        with ThreadPoolExecutor(4) as threads:
            asking = [threads.submit(ask, number) for number in range(4)]
            try:
                eventually(lambda: len(pages) > 50)
                assert client.stop_experiment("simulated-taste", promote="new").promoted == "new"
                eventually(lambda: not any(page.experiment for page in pages[-200:]))
            finally:
                done.set()
        assert [each.exception() for each in asking] == [None] * 4
        assert pages[0].experiment and {len(page.items) for page in pages} == {10}
        assert client.versions().versions[0].model == new and share_liked(client, shoppers) > 0.6
