"""Maps ratings and their features to the table rows that they look up, for training and for prediction."""

from tempcf.data.histories import Columns, UserHistories
from tempcf.data.metadata import DatasetMetadata
from tempcf.models.forward import LookupIndices
from tempcf.models.keys import IndexInputs
from tempcf.models.spec import ModelSpec


def build_lookup_indices(
    model: ModelSpec, rows: Columns, history: UserHistories, metadata: DatasetMetadata
) -> dict[str, LookupIndices]:
    """Compute the indices of each of a model's lookups.

    Args:
        model: The model.
        rows: The columns `user`, `item` and `model.required_columns`. An unknown user or item is -1.
        history: The training ratings of the users that `rows["user"]` indexes.
        metadata: The items, the calendar and the model's constants.

    Returns:
        The indices by lookup name. Lookups with the same key share their arrays.
    """
    inputs = IndexInputs(rows, history, metadata)
    keys = dict.fromkeys(lookup.key for lookup in model.lookups.values())
    indices_by_key = {key: key.build_indices(inputs) for key in keys}
    return {
        name: indices_by_key[lookup.key].scale(rows["dev"]) if lookup.drifts else indices_by_key[lookup.key]
        for name, lookup in model.lookups.items()
    }
