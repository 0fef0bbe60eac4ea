"""Draws the README's plot from the JSON of the search and serving benchmarks."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

SEARCHES = {
    "espalier": "Espalier",
    "authors_jax": "STATIC, JAX",
    "authors_torch_compiled": "STATIC, torch.compile",
    "authors_torch_eager": "STATIC, torch",
    "torch_compiled": "Our torch kernel, compiled",
}
STACKS = {
    "http_per_second": "Espalier, HTTP",
    "grpc_per_second": "Espalier, gRPC",
    "plain_stack_per_second": "FastAPI, torch, dict trie",
    "empty_route_per_second": "An empty FastAPI route",
}


def bars(axes: plt.Axes, title: str, figures: dict[str, float], labels: dict[str, str], format: str) -> None:
    shown = {label: figures[name] for name, label in labels.items() if name in figures}
    colours = ["#2f7d4f" if label.startswith("Espalier") else "#b4bab6" for label in shown]
    axes.bar_label(axes.barh(list(shown), list(shown.values()), 0.65, color=colours), fmt=format, padding=4)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.margins(x=0.2)
    axes.spines[:].set_visible(False)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    for name in ("search", "serving", "out"):
        flags.add_argument(name, type=Path)
    paths = flags.parse_args()
    title, searches = next(iter(json.loads(paths.search.read_text()).items()))
    sockets = json.loads(paths.serving.read_text())["sockets"]

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 2.4), layout="constrained")
    bars(left, f"One search over {title.split()[0]} items", searches, SEARCHES, "{:.2f} ms")
    bars(right, "Filtered requests a second, one core", sockets, STACKS, "{:,.0f}")
    figure.savefig(paths.out, dpi=150)


if __name__ == "__main__":
    main()
