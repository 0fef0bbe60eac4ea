"""What reads a history. Training and a GPU run these modules, and `tracing` makes a CPU's program of them.

So a `forward` here uses only the operations that `tracing` knows, and never branches on its inputs.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from espalier.models.builtin.inputs import FIRST_TYPE, NO_TYPE, START, TIME_BUCKETS, repeat_features
from espalier.models.builtin.shape import Shape
from espalier.models.builtin.tracing import corner, look_up

MAX_LOG_ODDS = 20.0
POINTER_REACH = 64  # An event with more orders after it points to nothing, which bounds a request's work.
_REPEAT_HIDDEN = 32


class Block(nn.Module):
    """Attention and a hidden layer. Its inputs and its output are normalised."""

    def __init__(self, shape: Shape, dropout: nn.Dropout) -> None:
        super().__init__()
        width, self.heads, self.scale = shape.width, shape.heads, (shape.width // shape.heads) ** -0.5
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.attention_by_age = nn.Parameter(_recency(shape.window).repeat(shape.heads, 1))
        self.expand, self.contract = nn.Linear(width, shape.hidden), nn.Linear(shape.hidden, width)
        self.dropout = dropout

    def forward(self, x: Tensor, slots: Tensor, bias: Tensor) -> Tensor:
        """`x` [histories, rows, width] attends to `slots`, with a `bias` [histories, heads, rows, slots]."""
        query = _split(self.query(x) * self.scale, self.heads).permute(0, 2, 1, 3)
        key = _split(self.key(slots), self.heads).permute(0, 2, 3, 1)
        value = _split(self.value(slots), self.heads).permute(0, 2, 1, 3)
        attended = ((query @ key + bias).softmax(3) @ value).permute(0, 2, 1, 3).flatten(2)
        x = x + self.dropout(self.merge(attended))
        x = x + self.dropout(self.contract(self.expand(self.norm(x)).relu()))
        return self.norm(x)

    def norm(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (self.merge.out_features,))


class Encoder(nn.Module):
    """In all blocks but the last, each event attends to those before it. In the last, each moment does."""

    never: Tensor
    distances: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        self.dropout = nn.Dropout(0.0)
        self._blocks = [Block(shape, self.dropout) for _ in range(shape.depth - 1)]
        self.lower = nn.ModuleList(self._blocks)
        for block in self._blocks:  # A new one changes little at first, so a refresh can add it.
            nn.init.zeros_(block.merge.weight)
            nn.init.zeros_(block.contract.weight)
        self.last = Block(shape, self.dropout)
        self.gain = nn.Parameter(torch.ones(width))

        self.by_type = _table(FIRST_TYPE + len(shape.types), width)
        self.by_type.data[START] = self.last.norm(torch.randn(width))
        if len(shape.types) > 1:
            self.by_goal = _table(FIRST_TYPE + len(shape.types), width)
        if shape.timed:
            self.by_gap, self.by_wait = _table(TIME_BUCKETS, width), _table(TIME_BUCKETS, width)
            self.attention_by_lapse = _table(shape.heads, TIME_BUCKETS)
            self.pointer_by_lapse = _table(2, TIME_BUCKETS)

        # The odds of a repeat (row 0) and of a lookalike (row 1), against the generator.
        self.pointer_query, self.pointer_gate = nn.Linear(width, 2 * width), nn.Linear(width, 2)
        self.pointer_by_age = nn.Parameter(
            _recency(min(shape.window, POINTER_REACH)) - torch.tensor([[4.0], [2.0]])
        )

        position = torch.arange(shape.window + 1)
        distances = position[:, None] - position
        self.register_buffer("distances", distances.masked_fill(distances < 0, shape.window + 1), False)
        self.register_buffer("never", torch.full((max(2, shape.heads), shape.window + 2), -torch.inf), False)

    def forward(
        self,
        vectors: Tensor,
        types: Tensor,
        gaps: Tensor,
        ages: Tensor,
        lapses: Tensor,
        newest: Tensor,
        goals: Tensor,
        waits: Tensor,
        skip_lower: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Read items' `vectors` [histories, slots, width], which are 0 at the start, and their `Inputs`.

        Returns states [histories, moments, width], and the log-odds [histories, 2, moments, slots] that the
        next item repeats, or looks like, the item in each slot.
        """
        shape = self.shape
        inputs = self.last.norm(vectors) + functional.embedding(types, self.by_type, NO_TYPE)
        if shape.timed:
            inputs = inputs + functional.embedding(gaps, self.by_gap, 0)
        slots = self.dropout(inputs)
        for block in () if skip_lower else self._blocks:
            by_distance = look_up(self._ended(block.attention_by_age, shape.heads), self.distances)
            slots = block(slots, slots, corner(by_distance, slots))

        asking = newest @ slots
        attention = look_up(self._ended(self.last.attention_by_age, shape.heads), ages)
        pointing = look_up(self._ended(self.pointer_by_age, 2), ages)
        if len(shape.types) > 1:
            asking = asking + functional.embedding(goals, self.by_goal, NO_TYPE)
        if shape.timed:
            asking = asking + functional.embedding(waits, self.by_wait, 0)
            attention = attention + look_up(self.attention_by_lapse, lapses)
            pointing = pointing + look_up(self.pointer_by_lapse, lapses)
        states = self.last(asking, slots, attention.permute(1, 0, 2, 3)) * self.gain

        query = _split(self.pointer_query(states) * (1 / shape.width), 2).permute(0, 2, 1, 3)
        gates = self.pointer_gate(states).permute(0, 2, 1).unsqueeze(3)
        odds = query @ inputs.permute(0, 2, 1).unsqueeze(1) + gates + pointing.permute(1, 0, 2, 3)
        return states, odds.clamp_max(MAX_LOG_ODDS)

    def _ended(self, by_age: Tensor, rows: int) -> Tensor:
        """The table, and then -inf for every greater age."""
        return torch.cat([by_age, self.never[:rows]], 1)


class RepeatTerm(nn.Module):
    """The log-odds that a user takes one of their own items again, from how they and others have taken it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.of_item = nn.Linear(repeat_features(len(shape.types)), _REPEAT_HIDDEN)
        self.of_state = nn.Linear(shape.width, _REPEAT_HIDDEN)
        self.output = nn.Linear(_REPEAT_HIDDEN, 1)
        self.output.bias.data.fill_(-5.0)

    def forward(self, features: Tensor, moments: Tensor, states: Tensor) -> Tensor:
        """[rows, 1], from `Repeats` and the moments' states."""
        hidden = self.of_item((features + 1).log()) + self.of_state(states).index_select(0, moments)
        odds: Tensor = self.output(hidden.relu())
        return odds.clamp_max(MAX_LOG_ODDS)


def _split(joined: Tensor, parts: int) -> Tensor:
    return joined.unflatten(2, (parts, -1))  # type: ignore[no-any-return]


def _recency(oldest: int) -> Tensor:
    """A bias by age that favours recent events."""
    return -torch.log1p(torch.arange(oldest + 1.0))


def _table(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(rows, columns))
