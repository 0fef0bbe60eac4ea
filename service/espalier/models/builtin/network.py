"""The retriever's network. Training and the tensor decoder both run it, and `cpu_reader` mirrors it.

The next item comes from a mixture of three sources:

- the generator, which picks a group of items code by code, then a member by its learned vector;
- a repeat of an item in the history;
- a lookalike of an item in the history: one that has similar content, or that often follows it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

NORM_EPSILON = 1e-5
MAX_LOG_ODDS = 20.0
_DROPOUT = 0.4


@dataclass(frozen=True)
class Shape:
    group_codes: tuple[int, ...]  # Codes at each of the leading SID levels, which together name a group.
    window: int
    width: int = 64
    heads: int = 2
    hidden: int = 256


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width, hidden = shape.width, shape.hidden
        self.dropout = nn.Dropout(_DROPOUT)

        # One causal attention layer. Its bias by age starts out favouring recent items.
        self.start = nn.Parameter(torch.randn(width))
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width, bias=False) for _ in range(4))
        recency = -torch.log1p(torch.arange(shape.window + 1.0))
        self.attention_by_age = nn.Parameter(recency.repeat(shape.heads, 1))
        self.expand, self.contract = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.gain = nn.Parameter(torch.ones(width))

        # The code head: one hidden layer over the state and the codes so far. Levels lie end to end.
        self.first_code = [sum(shape.group_codes[:level]) for level in range(len(shape.group_codes) + 1)]
        self.code_state = nn.Linear(width, hidden)
        self.code_prefix = nn.Parameter(0.1 * torch.randn(self.first_code[-2], hidden))
        self.code_output = nn.Linear(hidden, self.first_code[-1])

        # The odds of a repeat (row 0) and of a lookalike (row 1), against the generator.
        self.pointer_query = nn.Linear(width, 2 * width)
        self.pointer_gate = nn.Linear(width, 2)
        self.pointer_by_age = nn.Parameter(recency.repeat(2, 1) - torch.tensor([[4.0], [2.0]]))
        self.sharpness = nn.Parameter(torch.tensor([4.0]))

    def read(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Read item vectors [batch, length, width]. Position t of each result has seen the first t items.

        Returns states [batch, length + 1, width], and the log-odds [batch, 2, length + 1, length] that
        the next item repeats, or looks like, each of those items.
        """
        batch, length, width = vectors.shape
        inputs = _norm(torch.cat([self.start.expand(batch, 1, width), vectors], 1))
        position = torch.arange(length + 1, device=vectors.device)
        age = position[:, None] - position

        def by_age(table: Tensor) -> Tensor:
            return table[:, age.clamp(min=0)].masked_fill(age < 0, -torch.inf)

        def split(joined: Tensor, parts: int) -> Tensor:
            return torch.unflatten(joined, 2, (parts, -1)).transpose(1, 2)

        x = self.dropout(inputs)
        query, key, value = (split(part(x), self.shape.heads) for part in (self.query, self.key, self.value))
        attention = (query @ key.mT * query.shape[3] ** -0.5 + by_age(self.attention_by_age)).softmax(3)
        x = x + self.dropout(self.merge((attention @ value).transpose(1, 2).flatten(2)))
        x = x + self.dropout(self.contract(self.expand(_norm(x)).relu()))
        states = _norm(x) * self.gain

        odds = split(self.pointer_query(states), 2) @ inputs[:, None].mT / width
        odds = odds + self.pointer_gate(states).mT[..., None] + by_age(self.pointer_by_age)
        return states, odds[..., 1:].clamp(max=MAX_LOG_ODDS)

    def code_logits(self, states: Tensor, codes: Tensor, level: int) -> Tensor:
        """Logits [rows, codes] of a group level, from states [rows, width] and the codes before it."""
        hidden = self.code_state(states)
        for earlier in range(level):
            hidden = hidden + functional.embedding(
                codes[:, earlier] + self.first_code[earlier], self.code_prefix
            )
        own = slice(self.first_code[level], self.first_code[level + 1])
        return functional.linear(hidden.relu(), self.code_output.weight[own], self.code_output.bias[own])

    def likeness(self, similarity: Tensor) -> Tensor:
        """What a lookalike's odds are multiplied by, given its similarity. A blank, at 0, gets nothing."""
        return torch.exp(self.sharpness.float() * (similarity.float() - 1)) * (similarity != 0)


def _norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON)
