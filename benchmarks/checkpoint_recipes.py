"""The two checkpoints that `benchmarks.checkpoints` decodes, made with transformers alone, as users' are."""

import csv
import hashlib
import inspect
import json
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.harness import progress

INSTRUCTION = (
    "You help an office supplies shop to choose what to show next. Every product is written as three "
    "codes, from its broad kind down to its details.\n\n### Customer\nOldest first, this customer bought "
    "{history}. Which one product is the customer most likely to buy next? Answer with its codes and "
    "nothing else.\n\n### Answer\n"
)

Example = tuple[list[str], str]  # A history of item IDs, and the next item.


@dataclass(frozen=True)
class Recipe:
    name: str
    sids: Path
    examples: list[Example]
    template: str
    separator: str
    ending: str
    steps: int
    batch: int
    rate: float

    def spellings(self) -> dict[str, list[str]]:
        return json.loads(self.sids.read_bytes())

    def prompt(self, spellings: dict[str, list[str]], history: Sequence[str]) -> str:
        return self.template.replace("{history}", self.separator.join("".join(spellings[i]) for i in history))


def t5_recipe(data: Path) -> Recipe:
    """TIGER's layout and size, on Amazon Beauty."""
    users = defaultdict(list)
    with (data / "beauty/events.csv").open() as events:
        for event in csv.DictReader(events):
            users[event["user_id"]].append(event["item_id"])
    examples = [(seen[max(0, i - 10) : i], seen[i]) for seen in users.values() for i in range(1, len(seen))]
    return Recipe("t5", data / "beauty/sids.index.json", examples, "{history}", "", "{eos}", 320, 32, 2e-3)


def causal_recipe(data: Path) -> Recipe:
    """MiniOneRec's layout, with distilgpt2, on Amazon Office Products."""
    lines = map(json.loads, (data / "office/examples.jsonl").read_text().splitlines())
    examples = [(line["history"][-10:], line["next"]) for line in lines]
    return Recipe(
        "causal", data / "office/sids.index.json", examples, INSTRUCTION, ", ", "\n{eos}", 120, 4, 5e-4
    )


def checkpoint_for(recipe: Recipe, cache: Path, *, trained: bool) -> Path:
    """The recipe's checkpoint, made once. A change to its settings, data, code or library makes another."""
    code = [inspect.getsource(part) for part in (Recipe, _make, _train)]
    made_from = repr((replace(recipe, sids=Path()), code, transformers.__version__))
    version = hashlib.sha256(made_from.encode() + recipe.sids.read_bytes()).hexdigest()[:8]
    folder = cache / f"{recipe.name}-{'trained' if trained else 'untrained'}-{version}"
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        _make(recipe, draft, trained=trained)
        draft.rename(folder)
    return folder


def _make(recipe: Recipe, folder: Path, *, trained: bool) -> None:
    torch.manual_seed(0)
    source = "google-t5/t5-small" if recipe.name == "t5" else "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(sorted({token for sid in recipe.spellings().values() for token in sid}))
    if recipe.name == "t5":
        shape = {"d_model": 128, "d_ff": 1024, "d_kv": 64, "num_heads": 6, "num_layers": 4}
        config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **shape)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        # By default every new row starts at the mean of the old ones. Only training tells such rows apart,
        # so without it they are drawn at random, or all items would tie.
        model.resize_token_embeddings(len(tokenizer), mean_resizing=trained)
    if trained:
        _train(recipe, model, tokenizer)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def _train(recipe: Recipe, model: Any, tokenizer: Any) -> None:
    """Full fine-tuning on the answer and, if causal, the history's SIDs. A batch has one length."""
    spellings, generator = recipe.spellings(), random.Random(0)
    ending = recipe.ending.format(eos=tokenizer.eos_token)
    by_length = defaultdict(list)
    for example in recipe.examples:
        by_length[len(example[0])].append(example)
    betas = (0.9, 0.999 if model.config.is_encoder_decoder else 0.95)
    # T5's embeddings start some 20 times as large as its other weights, and take steps to match.
    embeddings = model.get_input_embeddings().weight
    groups = [{"params": [embeddings]}, {"params": [p for p in model.parameters() if p is not embeddings]}]
    rates = [recipe.rate * (20 if model.config.is_encoder_decoder else 1), recipe.rate]
    optimizer = torch.optim.AdamW(groups, betas=betas, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, recipe.steps, pct_start=0.1)
    model.eval()  # Less than one epoch needs no dropout.
    for step in range(recipe.steps):
        batch = generator.sample(by_length[len(generator.choice(recipe.examples)[0])], recipe.batch)
        prompts = torch.tensor(tokenizer([recipe.prompt(spellings, seen) for seen, _ in batch]).input_ids)
        texts = ["".join(spellings[item]) + ending for _, item in batch]
        answers = torch.tensor(tokenizer(texts, add_special_tokens=False).input_ids)
        if model.config.is_encoder_decoder:
            loss = model(prompts, labels=answers).loss
        else:
            tokens = torch.cat([prompts, answers], 1)
            taught = torch.cat([prompts >= tokenizer.vocab_size, answers >= 0], 1)[:, 1:]
            states = model.base_model(tokens[:, :-1]).last_hidden_state
            loss = torch.nn.functional.cross_entropy(model.lm_head(states[taught]), tokens[:, 1:][taught])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % (recipe.steps // 10) == 0 or step == recipe.steps - 1:
            progress(f"{recipe.name}: step {step}, loss {loss.item():.2f}, {time.process_time():.0f} CPU s")
