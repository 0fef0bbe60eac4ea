"""What training minimises for a batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from espalier.models.builtin.network import Network

# The share of the first code's target that is the generator's own distribution, and not the true codes.
_DISTILLATION_WEIGHT = 0.85
_BARRED = -1e4


class Wanted(NamedTuple):
    """The batch's targets."""

    items: Tensor
    moments: Tensor
    vectors: Tensor  # [targets, width + 1]: the last column is the bias.
    codes: Tensor  # [targets, group levels]
    pointed: Tensor  # The mass of the pointers to it.


class Negatives(NamedTuple):
    """A sample that stands in for the whole catalog."""

    items: Tensor  # Distinct and ascending, so that their first codes ascend too.
    vectors: Tensor
    first_codes: Tensor
    log_weights: Tensor  # How many items each stands for.


def loss(network: Network, states: Tensor, pointed: Tensor, wanted: Wanted, negatives: Negatives) -> Tensor:
    """Per target: the mixture's loss with a softmax over all items as its generator, plus the code head's.

    That softmax, cut down to one group, is what later scores the group's members. `states` and `pointed`,
    the mass of all pointers, have a row for each moment.
    """
    moments, codes = wanted.moments, wanted.codes
    own_states = states.index_select(0, moments)
    logits = (own_states * wanted.vectors[:, :-1]).sum(1) + wanted.vectors[:, -1]
    log_others, shares = _SampledSoftmax.apply(  # type: ignore[no-untyped-call]
        states, negatives.vectors, wanted, negatives
    )
    top = log_others.detach().scatter_reduce(0, moments, logits.detach(), "amax")
    total = (log_others - top).exp().index_add(0, moments, (logits - top[moments]).exp())
    log_total = top + total.log()
    generated = logits - log_total.index_select(0, moments)
    mixed = torch.logaddexp(generated, (wanted.pointed + 1e-30).log())

    # A large order counts for more than a small one, but not for as much as its lines.
    lines = torch.zeros_like(top).index_add_(0, moments, torch.ones_like(logits))
    weights = lines.rsqrt()[moments]

    # A true code is weighted by the generator's responsibility for the event. The first code's target is
    # also distilled from the softmax over items, since true codes alone are soon memorised.
    with torch.no_grad():
        responsibility, distilled = weights * (generated - mixed).exp(), _DISTILLATION_WEIGHT * lines.sqrt()
        teacher = _by_first_code(shares, negatives.first_codes, network.shape.group_codes[0])
        soft_target = teacher * (distilled * (log_others - log_total).exp())[:, None]
        on_true_code = distilled[moments] * generated.exp() + (1 - _DISTILLATION_WEIGHT) * responsibility
        soft_target.index_put_((moments, codes[:, 0]), on_true_code, accumulate=True)
    code_loss = -(soft_target * network.code_logits(states, codes, 0).log_softmax(1)).sum()
    for level in range(1, codes.shape[1]):
        level_logits = network.code_logits(own_states, codes, level)
        code_loss = code_loss + responsibility @ functional.cross_entropy(
            level_logits, codes[:, level], reduction="none"
        )
    summed: Tensor = lines.sqrt() @ pointed.log1p() - weights @ mixed + code_loss
    return summed / weights.sum()


def _by_first_code(shares: Tensor, first_codes: Tensor, size: int) -> Tensor:
    """Sum the columns of `shares` [moments, negatives] by first code."""
    return shares.new_zeros(len(shares), size).scatter_add_(1, first_codes.expand_as(shares), shares)


class _SampledSoftmax(torch.autograd.Function):
    """Each moment's log-sum-exp over the negatives other than its own targets, and their shares of it.

    This is the largest tensor of a step. Autograd would pass over it five times, where this needs two.
    """

    @staticmethod
    def forward(
        context: Any, states: Tensor, vectors: Tensor, wanted: Wanted, negatives: Negatives
    ) -> tuple[Tensor, Tensor]:
        logits = torch.addmm(vectors[:, -1] + negatives.log_weights, states, vectors[:, :-1].T)
        columns = torch.searchsorted(negatives.items, wanted.items).clamp(max=len(vectors) - 1)
        barring = _BARRED * (negatives.items[columns] == wanted.items)
        logits.index_put_((wanted.moments, columns), barring, accumulate=True)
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
