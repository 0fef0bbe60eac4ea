"""One epoch of `espalier train` on a synthetic shop and on a tenth of it: are time and memory linear?"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import harness


def write_shop(size: int, folder: Path) -> int:
    """A shop of `size` items and as many users. Returns its number of events."""
    import pyarrow.parquet as pq

    from espalier.training.synthetic import make_shop

    shop = make_shop(items=size, users=size)
    pq.write_table(shop.items, folder / "items.parquet")
    pq.write_table(shop.events, folder / "events.parquet")
    return len(shop.events)


def measure(size: int) -> dict[str, float]:
    """The whole command, from reading the files to writing the model folder."""
    harness.progress(f"training on {size:,} items")
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory starts at its parent's, so this process must never hold a shop.
        with ProcessPoolExecutor(1) as pool:
            events = pool.submit(write_shop, size, Path(folder)).result()
        flags = ["--events=events.parquet", "--items=items.parquet", "--out=model", "--epochs=1"]
        started = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "espalier", "train", *flags, "--device=cpu"], cwd=folder, stdout=sys.stderr
        ) as training:
            _, status, usage = os.wait4(training.pid, 0)
        if status:
            raise SystemExit(f"training on {size:,} items failed")
        return {
            "items": size,
            "events": events,
            "wall_seconds": time.perf_counter() - started,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "peak_gb": usage.ru_maxrss * 1024 / 1e9,
            "model_mb": sum(file.stat().st_size for file in Path(folder, "model").iterdir()) / 1e6,
        }


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--items", type=int, help="by default 1,000,000, or 10,000 with --quick")
    options = flags.parse_args()
    size = options.items or (10_000 if options.quick else 1_000_000)
    tenth, whole = measure(size // 10), measure(size)
    ratios = {
        f"{name}_over_tenth": whole[figure] / tenth[figure]
        for name, figure in {"wall": "wall_seconds", "cpu": "cpu_seconds", "memory": "peak_gb"}.items()
    }
    harness.report({"tenth": tenth, "whole": whole}, ratios, options.json)


if __name__ == "__main__":
    main()
