import shutil
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import faults, harness
from benchmarks.faults.cluster import Cluster
from benchmarks.faults.run import Run
from benchmarks.faults.shop import Shop
from loadtest.stack import Stack

FULL, QUICK = (1000, 1_000_000), (10, 5000)  # Faults, and pages.
# These are reported even when they are 0. Any other violation is reported by its own name.
HEADLINES = {
    "acknowledged changes lost": ("lost change", "stale item", "lost event", "lost erasure"),
    "ineligible items": ("sold-out item", "item outside the filter", "item from the history"),
    "wrong variants": ("wrong variant", "variant as an item"),
    "short pages": ("short page",),
}


def main() -> None:
    flags = harness.parser(faults.__doc__)
    flags.add_argument("--seed", type=int, default=0, help="fixes the faults, their order and their lengths")
    flags.add_argument("--faults", type=int, help=f"at least so many; {FULL[0]:,} by default")
    flags.add_argument("--pages", type=int, help=f"at least so many; {FULL[1]:,} by default")
    flags.add_argument(
        "--no-mount", action="store_true", help="fill disks by a file size limit, as without root"
    )
    options = flags.parse_args()
    least_faults, least_pages = QUICK if options.quick else FULL
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it ends its processes and unmounts.

    start, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="espalier-faults-"))
    harness.progress(f"logs are in {folder}, and stay there if the run fails")
    with Stack(folder, workers=2) as stack:
        cluster = Cluster(stack, mount=not options.no_mount)
        cluster.start()
        with closing(Shop(stack.key("operator"))) as shop:
            run = Run(
                cluster, shop, options.seed, options.faults or least_faults, options.pages or least_pages
            )
            try:
                run.go(restart_all=not options.quick)
            except (TimeoutError, ChildProcessError) as error:
                shop.note([("no recovery", str(error))], "after the last round")

    headlines = {name: sum(shop.violations[kind] for kind in kinds) for name, kinds in HEADLINES.items()}
    sections = {
        "run": {
            "seed": options.seed,
            "seconds": time.monotonic() - start,
            "full disk": "tmpfs" if cluster.versions.mounted else "size limit",
        },
        "faults": {"all": run.struck.total(), **dict(sorted(run.struck.items()))},
        "traffic": dict(sorted(shop.counts.items())),
        "violations": {"all": shop.violations.total(), **headlines, **shop.violations},
    }
    ratios = {"violations_per_fault": shop.violations.total() / max(1, run.struck.total())}
    harness.report(sections, ratios, options.json)
    if shop.violations:
        sys.exit("\n".join(shop.examples))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
