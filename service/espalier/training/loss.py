"""What training minimises for a batch of windows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from espalier.models.builtin.network import Network
from espalier.training.covisits import Covisits, CovisitWeight, own_counts

# The share of the first code's target that is the generator's own distribution, and not the one true code.
_DISTILLATION_WEIGHT = 0.7


class Windows(NamedTuple):
    """Stretches of histories, [windows, length, ...]. Each item is predicted from those before it."""

    items: Tensor  # -1 is padding.
    vectors: Tensor  # [..., width + 1]: the last column is the bias.
    codes: Tensor  # [..., group levels]
    lookalikes: Tensor
    similarity: Tensor
    covisits: Covisits


class Negatives(NamedTuple):
    """A sample that stands in for the whole catalog."""

    items: Tensor  # Distinct and ascending, so that their first codes ascend too.
    vectors: Tensor
    first_codes: Tensor
    log_weights: Tensor  # How many items each stands for.


def loss(network: Network, covisit_weight: CovisitWeight, windows: Windows, negatives: Negatives) -> Tensor:
    """Per event: the mixture's loss with a softmax over all items as its generator, plus the code head's.

    That softmax, cut down to one group, is what later scores the group's members.
    """
    real = windows.items >= 0
    targets, wanted, codes = windows.items[real], windows.vectors[real], windows.codes[real]
    states, odds = network.read(windows.vectors[:, :-1, :-1])
    states = states[real]

    target_logit = (states * wanted[:, :-1]).sum(1) + wanted[:, -1]
    log_total, shares = _SampledSoftmax.apply(  # type: ignore[no-untyped-call]
        states, negatives.vectors, targets, negatives
    )
    generated = functional.logsigmoid(target_logit - log_total)
    on_target, in_all = (mass[real] for mass in _pointer_masses(network, covisit_weight, windows, odds))
    mixed = torch.logaddexp(generated, (on_target + 1e-30).log())

    # A true code is weighted by the generator's responsibility for the event. The first code's target is
    # also distilled from the softmax over items, since true codes alone are soon memorised.
    with torch.no_grad():
        responsibility, confidence = (generated - mixed).exp()[:, None], generated.exp()[:, None]
        teacher = _by_first_code(shares, negatives.first_codes, network.shape.group_codes[0])
        soft_target = teacher * (_DISTILLATION_WEIGHT * (1 - confidence))
        on_true_code = _DISTILLATION_WEIGHT * confidence + (1 - _DISTILLATION_WEIGHT) * responsibility
        soft_target.scatter_add_(1, codes[:, :1], on_true_code)
    code_loss = -(soft_target * network.code_logits(states, codes, 0).log_softmax(1)).sum(1)
    for level in range(1, codes.shape[1]):
        logits = network.code_logits(states, codes, level)
        level_loss = functional.cross_entropy(logits, codes[:, level], reduction="none")
        code_loss = code_loss + responsibility[:, 0] * level_loss
    return (in_all.log1p() - mixed + code_loss).mean()


def _pointer_masses(
    network: Network, covisit_weight: CovisitWeight, windows: Windows, odds: Tensor
) -> tuple[Tensor, Tensor]:
    """[windows, length] each: the mass of the pointers to each position's own item, and of them all."""
    items, similarity = windows.items.int(), windows.similarity[:, :-1]
    covisits, counts, log_totals = (table[:, :-1] for table in windows.covisits)

    def listed(lists: Tensor, values: Tensor) -> Tensor:
        """[windows, position, earlier position]: the value of this item in the earlier one's list, or 0."""
        return torch.einsum("wpek,wek->wpe", (lists[:, None] == items[:, :, None, None]).float(), values)

    others = listed(covisits, counts) - own_counts(items.shape[1], items.device)
    likeness = network.likeness(listed(windows.lookalikes[:, :-1], similarity)) + covisit_weight(
        others, log_totals.mT
    )
    all_likeness = (network.likeness(similarity) + covisit_weight(counts, log_totals)).sum(2)
    repeat, alike = odds.exp().unbind(1)
    on_target = repeat * (items[:, None, :-1] == items[:, :, None]) + alike * likeness
    return on_target.sum(2), (repeat + alike * all_likeness[:, None]).sum(2)


def _by_first_code(shares: Tensor, first_codes: Tensor, size: int) -> Tensor:
    """Sum the columns of `shares` [events, negatives] by first code."""
    return shares.new_zeros(len(shares), size).scatter_add_(1, first_codes.expand_as(shares), shares)


class _SampledSoftmax(torch.autograd.Function):
    """Each event's log-sum-exp over the negatives other than its own target, and their shares of it.

    This is the largest tensor of a step. Autograd would pass over it five times, where this needs two.
    """

    @staticmethod
    def forward(
        context: Any, states: Tensor, vectors: Tensor, targets: Tensor, negatives: Negatives
    ) -> tuple[Tensor, Tensor]:
        logits = torch.addmm(vectors[:, -1] + negatives.log_weights, states, vectors[:, :-1].T)
        column = torch.searchsorted(negatives.items, targets).clamp(max=len(vectors) - 1)[:, None]
        logits.scatter_add_(1, column, -1e4 * (negatives.items[column] == targets[:, None]))
        shares = logits.softmax(1)
        context.save_for_backward(states, vectors, shares)
        context.mark_non_differentiable(shares)
        context.set_materialize_grads(False)
        return logits.amax(1) - shares.amax(1).log(), shares

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        states, vectors, shares = context.saved_tensors
        scale = gradients[0][:, None]
        return (
            scale * (shares @ vectors[:, :-1]),
            shares.T @ torch.cat([scale * states, scale], 1),
            None,
            None,
        )
