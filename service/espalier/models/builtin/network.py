"""The retriever's network.

The next item comes from a mixture of three sources:

- the generator, which picks a group of items code by code, then a member by its learned vector;
- a repeat of an item in the history;
- a lookalike of an item in the history: one that has similar content, or that often follows it.
"""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from espalier.models.builtin.encoder import Encoder, RepeatTerm
from espalier.models.builtin.inputs import FIRST_TYPE, START
from espalier.models.builtin.shape import Shape


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.encoder = Encoder(shape)
        self.repeat_term = RepeatTerm(shape) if shape.repeats else None
        self.sharpness = nn.Parameter(torch.tensor([4.0]))

        # The code head: one hidden layer over the state and the codes so far. Levels lie end to end.
        self.first_code = [sum(shape.group_codes[:level]) for level in range(len(shape.group_codes) + 1)]
        self.code_state = nn.Linear(shape.width, shape.hidden)
        self.code_prefix = nn.Parameter(0.1 * torch.randn(self.first_code[-2], shape.hidden))
        self.code_output = nn.Linear(shape.hidden, self.first_code[-1])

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

    def reshaped(self, shape: Shape) -> Self:
        """A network of another shape, with all that this one has learned and that has a place in it.

        The new shape's types must begin with this one's, so that each keeps its rows and columns.
        """
        other, learned = type(self)(shape), self.state_dict()
        for name, weights in other.state_dict().items():
            if name in learned:
                both = tuple(map(slice, map(min, weights.shape, learned[name].shape)))
                weights[both] = learned[name][both]
        if self.shape.timed and not shape.timed:  # What an unknown time added now holds for every event.
            other.encoder.pointer_gate.bias.data += self.encoder.pointer_by_lapse.data[:, 0]
        return other


def weights_of_format_1(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 had one block, with its weights beside the encoder's, and a start vector but no types."""
    blocks = {"query", "key", "value", "merge", "attention_by_age", "expand", "contract"}
    encoders = {"gain", "pointer_query", "pointer_gate", "pointer_by_age"}
    owners = dict.fromkeys(blocks, "encoder.last.") | dict.fromkeys(encoders, "encoder.")
    weights = {owners.get(name.split(".")[0], "") + name: tensor for name, tensor in stored.items()}
    start = weights.pop("start")
    by_type = weights["encoder.by_type"] = start.new_zeros(FIRST_TYPE, len(start))
    by_type[START] = functional.layer_norm(start, start.shape)
    return weights
