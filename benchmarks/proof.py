"""What the default request's proof costs in the engine, against one plain pass at beam 32."""

import itertools
from collections.abc import Callable

import numpy as np

from benchmarks import harness, workloads
from espalier.engine.answers import Page
from espalier.engine.recommend import recommend
from espalier.engine.request import Request
from espalier.engine.snapshot import Snapshot

K, BEAM, SHARES = 10, 32, (1.0, 0.1, 0.01)
CHECKED = 100  # Requests that are also answered by scoring every item.


def pages(snapshot: Snapshot, requests: list[Request]) -> list[Page]:
    return [recommend(snapshot, [request]).pages[0] for request in requests]


def in_rotation(snapshot: Snapshot, requests: list[Request]) -> Callable[[], object]:
    rotation = itertools.cycle(requests)
    return lambda: recommend(snapshot, [next(rotation)])


def ids(page: Page) -> list[str]:
    return [item.id for item in page.items]


def measure(snapshot: Snapshot, histories: list[list[str]], share: float) -> dict[str, float]:
    def at_beam(beam: int | None) -> list[Request]:
        return [workloads.request(each, K, workloads.passing(share, snapshot), beam) for each in histories]

    kinds = {"default": at_beam(None), "beam_32": at_beam(BEAM)}
    # A beam as wide as the catalog prunes nothing.
    truths = pages(snapshot, at_beam(len(snapshot.catalog))[:CHECKED])
    figures = {}
    for name, requests in kinds.items():
        answers = pages(snapshot, requests)
        pairs = list(zip(answers, truths, strict=False))
        if any(page.certified and ids(page) != ids(truth) for page, truth in pairs):
            raise SystemExit(f"a certified {name} page differs from the one that scoring every item gives")
        figures[f"{name}_certified"] = float(np.mean([page.certified for page in answers]))
        figures[f"{name}_recall"] = float(np.mean([len({*ids(a)} & {*ids(b)}) / K for a, b in pairs]))
    contenders = {f"{name}_p50_ms": in_rotation(snapshot, requests) for name, requests in kinds.items()}
    return figures | harness.median_ms(contenders, rounds=len(histories) // 50, calls=50)


def main() -> None:
    flags = workloads.parser(__doc__).parse_args()
    harness.use_one_core()
    shop = workloads.beauty(flags.model, flags.data).with_lots()
    snapshot, histories = shop.snapshot(), shop.histories[: 500 if flags.quick else 5000]
    sections, ratios = {}, {}
    for share in SHARES:
        got = sections[f"{share:.0%} eligible"] = measure(snapshot, histories, share)
        ratios[f"certified_at_{100 * share:.0f}"] = got["default_certified"]
        ratios[f"default_over_beam_32_at_{100 * share:.0f}"] = got["default_p50_ms"] / got["beam_32_p50_ms"]
    harness.report(sections, ratios, flags.json)


if __name__ == "__main__":
    main()
