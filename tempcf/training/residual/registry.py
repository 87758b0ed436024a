"""Maps each type of residual term to its trainer."""

from collections.abc import Callable
from typing import Any

from tempcf.models.spec import ModelSpec
from tempcf.models.terms import ItemNeighbors, TemporalResiduals
from tempcf.training.residual.base import ResidualTermTrainer
from tempcf.training.residual.item_neighbors import ItemNeighborsTrainer
from tempcf.training.residual.temporal import TemporalResidualsTrainer

RESIDUAL_TRAINERS: dict[type, Callable[[Any], ResidualTermTrainer]] = {
    ItemNeighbors: ItemNeighborsTrainer,
    TemporalResiduals: TemporalResidualsTrainer,
}


class NullResidualTrainer(ResidualTermTrainer):
    """The trainer of a model that has no residual term."""


def create_residual_trainer(spec: ModelSpec) -> ResidualTermTrainer:
    """Return a new trainer for the residual term of `spec`, or one that does nothing if it has none."""
    term = spec.residual_term
    return NullResidualTrainer() if term is None else RESIDUAL_TRAINERS[type(term)](term)
