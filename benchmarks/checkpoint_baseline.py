"""`transformers.generate` with a Python trie, and its race against the engine on the same weights."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle

import pyarrow as pa
import torch
import transformers

from benchmarks import bare, harness
from espalier.catalog.table import Catalog
from espalier.engine.answers import Page
from espalier.engine.recommend import recommend
from espalier.engine.retriever import Runtime
from espalier.engine.snapshot import Snapshot
from espalier.models.heads.dense import Head
from espalier.models.heads.trials import TOP
from espalier.models.hf.library import Transformer
from espalier.models.hf.model import CheckpointModel

ROUNDING = 2e-3

History = tuple[str, ...]
Tokens = tuple[int, ...]


class Generate:
    """The usual way: the library's beam search, told by a dictionary which tokens may come next."""

    def __init__(
        self, network: Transformer, answers: dict[str, Tokens], prompts: dict[History, list[int]]
    ) -> None:
        """Each item's answer ends in EOS. Prompts come tokenized, so that is left out of its time."""
        self.network, self.answers, self.prompts = network, answers, prompts
        following = defaultdict(set)
        for answer in answers.values():
            for i, token in enumerate(answer):
                following[answer[:i]].add(token)
        self._trie = {prefix: sorted(tokens) for prefix, tokens in following.items()}
        self._depth = max(map(len, answers.values()))
        (self._eos,) = {answer[-1] for answer in answers.values()}

    @torch.inference_mode()
    def __call__(self, history: History, beam: int) -> dict[Tokens, float]:
        """Each answer's tokens and its score, best first."""
        prompt = torch.tensor([self.prompts[history]], device=self.network.device)
        start = 1 if self.network.config.is_encoder_decoder else prompt.shape[1]
        settings = transformers.GenerationConfig(
            num_beams=beam,
            num_return_sequences=beam,
            max_new_tokens=self._depth,
            length_penalty=0.0,
            eos_token_id=self._eos,
            pad_token_id=self._eos,
            decoder_start_token_id=0,
            use_cache=True,
            output_scores=True,
            return_dict_in_generate=True,
        )
        output = self.network.generate(
            prompt,
            settings,
            attention_mask=torch.ones_like(prompt),
            prefix_allowed_tokens_fn=lambda _, ids: self._trie.get(tuple(ids[start:].tolist()), [self._eos]),
        )
        answers = map(tuple, output.sequences[:, start:].tolist())
        return dict(zip(answers, output.sequences_scores.tolist(), strict=True))


def snapshot_with(
    model: CheckpointModel, head: Head, ids: Iterable[str], runtime: Runtime | None = None
) -> Snapshot:
    model = copy.copy(model)
    model.head = head
    items = Catalog.from_arrow(pa.table({"id": list(ids)}))
    return Snapshot.of(model, items, runtime or Runtime("cpu"))


def ask(snapshot: Snapshot, history: History, beam: int) -> Page:
    """A whole request to the engine, from item IDs to item IDs. `generate` does not exclude the history."""
    (page,) = recommend(snapshot, [bare.request(history, beam, beam, exclude_history=False)]).pages
    if isinstance(page, Exception):
        raise page
    return page


def time_requests(generate: Generate, snapshots: dict[str, Snapshot], beam: int) -> dict[str, float]:
    """Each round is another history. The timed answers are the ones that are compared."""
    contenders = {"generate": generate} | {name: partial(ask, one) for name, one in snapshots.items()}
    answers = defaultdict(list)

    def turn(name: str) -> Callable[[], None]:
        upcoming = cycle(generate.prompts)
        return lambda: answers[name].append(contenders[name](next(upcoming), beam))

    times = harness.median_ms({name: turn(name) for name in contenders}, len(generate.prompts))
    figures = {f"beam{beam}_{name}_ms": taken for name, taken in times.items()}
    for name in snapshots:
        pairs = zip(answers[name], answers["generate"], strict=True)
        figures[f"beam{beam}_{name}_least_agreement"] = min(_agreement(*pair, generate) for pair in pairs)
        figures[f"beam{beam}_{name}_largest_tolerance"] = max(page.score_tolerance for page in answers[name])
    return figures


def warm_up(generate: Generate, snapshots: dict[str, Snapshot]) -> None:
    """Compile kernels, and touch the weights."""
    history = next(iter(generate.prompts))
    generate(history, 2)
    for snapshot in snapshots.values():
        ask(snapshot, history, 2)


def check_head(head: Head, states: torch.Tensor) -> None:
    """Its interval must hold plain torch's log Z, and its top logits must be plain torch's."""
    logits, partition = head.layer.logits(states), head.log_partition(states)
    exact = logits.logsumexp(1)
    if not ((partition.low - ROUNDING <= exact) & (exact <= partition.high + ROUNDING)).all():
        raise SystemExit(f"the {head.name} head's interval misses log Z")
    if not (head.top_k(states, TOP).logits - logits.topk(TOP).values).abs().max() <= ROUNDING:
        raise SystemExit(f"the {head.name} head's top {TOP} is not the dense head's")


def _agreement(page: Page, expected: dict[Tokens, float], generate: Generate) -> float:
    """The share of the page that `generate` found too. Their scores must agree within the tolerance."""
    answers = [generate.answers[item.id] for item in page.items]
    gaps = [item.score - expected[a] for item, a in zip(page.items, answers, strict=True) if a in expected]
    share = len(gaps) / len(answers)
    # A near-tie at the edge of the beam may fall either way.
    if share < 0.9 or min(gaps) < -ROUNDING or max(gaps) > page.score_tolerance + ROUNDING:
        raise SystemExit(f"the answers differ: {share:.0%} are shared, with score differences {gaps}")
    return share
