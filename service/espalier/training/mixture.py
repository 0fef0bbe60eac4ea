"""The encoder's and the pointers' part of a training step: states, and the masses that the loss needs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.models.builtin.inputs import NO_TYPE, Inputs, describe, describe_repeats, repeat_features
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.network import Network
from espalier.training.batches import Batch
from espalier.training.covisits import Covisits, CovisitWeight
from espalier.training.habits import Habits
from espalier.training.targets import Targets, find_hits, find_repeated


class Grid(NamedTuple):
    """A batch as the encoder takes it, with each stretch's moments padded to one number."""

    items: Ints  # [stretches, slots]
    inputs: Inputs
    cells: Ints  # [moments]: where each lies, once [stretches, padded moments] is flattened.


class Mixed(NamedTuple):
    states: Tensor  # [moments, width]
    in_all: Tensor  # [moments]: the mass of all pointers.
    on_targets: Tensor  # [targets]


def lay_out(batch: Batch, window: int) -> Grid:
    real = np.arange(batch.counts.max()) < batch.counts[:, None]
    cuts, waits = batch.starts[:, None].repeat(real.shape[1], 1), np.full(real.shape, np.nan)
    goals = np.full(real.shape, NO_TYPE)
    cuts[real], waits[real], goals[real] = batch.moments.cuts, batch.waits, batch.moments.goals
    items, inputs = describe(batch.events, batch.starts, cuts, waits, goals, window)
    # Where each event is an order, all stretches have the ages of the longest, and share its biases.
    longest = inputs.ages[batch.counts.argmax(), None]
    if (inputs.ages == longest).all(2)[real].all():
        inputs = inputs._replace(ages=longest)
    return Grid(items, inputs, np.flatnonzero(real))


@dataclass(frozen=True)
class Mixture:
    network: Network
    covisit_weight: CovisitWeight
    known: KnownItems
    covisits: Covisits
    habits: Habits | None
    orders: Ints  # The log's.
    device: str

    def __call__(
        self, batch: Batch, grid: Grid, targets: Targets, vectors: Tensor, skip_lower: bool
    ) -> Mixed:
        """`vectors` are those of the grid's items."""
        states, odds = self.network.encoder(vectors, *map(self._tensor, grid.inputs), skip_lower)
        cells = self._tensor(grid.cells)
        states = states.flatten(0, 1).index_select(0, cells)
        in_all, on_targets = self._pointers(batch, grid, targets, odds.exp())
        in_all = in_all.flatten().index_select(0, cells)
        if self.network.repeat_term and self.habits:
            cuts, features = batch.moments.cuts, repeat_features(len(self.network.shape.types))
            repeats = describe_repeats(
                batch.events,
                batch.oldest,
                cuts,
                batch.waits,
                self.habits.table,
                self.habits.periods[cuts],
                features,
            )
            moments = self._tensor(repeats.moments)
            masses = self.network.repeat_term(self._tensor(repeats.features), moments, states)[:, 0].exp()
            rows = self._tensor(find_repeated(batch.events.items, targets, repeats))
            in_all = in_all.index_add(0, moments, masses)
            on_targets = on_targets + torch.cat([masses, masses.new_zeros(1)]).index_select(0, rows)
        return Mixed(states, in_all, on_targets)

    def _pointers(self, batch: Batch, grid: Grid, targets: Targets, masses: Tensor) -> tuple[Tensor, Tensor]:
        """From `masses` [stretches, 2, moments, slots], the sums by the grid's moments and by target."""
        known, covisits, likeness = self.known, self.covisits, self.network.likeness
        similarity, counts, log_totals = (
            self._tensor(table[grid.items])
            for table in (known.similarity, covisits.counts, covisits.log_totals)
        )
        listed = (likeness(similarity) + self.covisit_weight(counts, log_totals)).sum(2)
        strengths = torch.stack([torch.ones_like(listed), listed], 1) * self._tensor(grid.items >= 0)[:, None]
        in_all = (masses * strengths[:, :, None]).sum((1, 3))

        hits = find_hits(batch, targets, self.orders, known.lookalikes, known.similarity, covisits)
        _, _, moments, slots = masses.shape
        stretch, moment = np.divmod(grid.cells[targets.moments[hits.targets]], moments)
        places = ((2 * stretch + np.arange(2)[:, None]) * moments + moment) * slots + hits.slots
        repeat, alike = masses.flatten().gather(0, self._tensor(places.ravel())).view(2, -1)
        totals = self._tensor(covisits.log_totals[grid.items[stretch, hits.slots], 0])
        listed = likeness(self._tensor(hits.similarity)) + self.covisit_weight(
            self._tensor(hits.counts), totals
        )
        on_hits = repeat * self._tensor(hits.same) + alike * listed
        return in_all, masses.new_zeros(len(targets.items)).index_add(0, self._tensor(hits.targets), on_hits)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)
