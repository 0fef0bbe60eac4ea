"""Top-k recommendations by generative retrieval. The names exported here are the public ones."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from espalier.api.client import Client as Client
    from espalier.engine.answers import Page as Page
    from espalier.engine.messages import ExplainRequest as ExplainRequest
    from espalier.engine.messages import PastEvent as PastEvent
    from espalier.engine.messages import RecommendRequest as RecommendRequest
    from espalier.errors import EspalierError as EspalierError
    from espalier.events.messages import Event as Event
    from espalier.index.bitmap import Bitmap as Bitmap
    from espalier.index.build import build_trie as build_trie
    from espalier.index.trie import Trie as Trie
    from espalier.search.cpu import CpuKernel as CpuKernel
    from espalier.search.decoder import Decoder as Decoder
    from espalier.search.proof import beam_search as beam_search
    from espalier.search.query import Query as Query
    from espalier.search.query import Result as Result
    from espalier.search.tensor import TensorKernel as TensorKernel
    from espalier.serving.local import Recommender as Recommender
    from espalier.versions.messages import Arm as Arm
    from espalier.versions.messages import NewExperiment as NewExperiment

# Loaded on first use, so that the client needs no torch and the search needs no web stack.
_EXPORTS = {
    "Arm": "versions.messages",
    "Bitmap": "index.bitmap",
    "Client": "api.client",
    "CpuKernel": "search.cpu",
    "Decoder": "search.decoder",
    "EspalierError": "errors",
    "Event": "events.messages",
    "ExplainRequest": "engine.messages",
    "NewExperiment": "versions.messages",
    "Page": "engine.answers",
    "PastEvent": "engine.messages",
    "Query": "search.query",
    "RecommendRequest": "engine.messages",
    "Recommender": "serving.local",
    "Result": "search.query",
    "TensorKernel": "search.tensor",
    "Trie": "index.trie",
    "beam_search": "search.proof",
    "build_trie": "index.build",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'espalier' has no attribute {name!r}")
    return getattr(importlib.import_module(f"espalier.{_EXPORTS[name]}"), name)
