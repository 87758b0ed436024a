"""Checks that a source spells its ids as the model's training ratings did."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from tempcf.data.ids import FLOAT_OR_PADDED_ID, validate_id_spelling
from tempcf.errors import TempcfError
from tempcf.storage.model_io import StoredModel

MAX_CHECKED_ROWS = 10_000


def check_float_id_spelling(float_id_examples: Mapping[str, str], model: StoredModel, option: str) -> None:
    """Reject ids such as "618.0", which pandas writes once a column has held a null, unless the model has such ids.

    Args:
        float_id_examples: By entity type, an example id if all of the source's sampled ids are spelled so.
        model: The model in which the ids will be looked up.
        option: The option that names the source, for the error message.

    Raises:
        TempcfError: If none of these ids could match the model's.
    """
    for entity_type, example in float_id_examples.items():
        if not any(pc.any(pc.ends_with(ids, ".0")).as_py() for ids in _iterate_known_ids(model, entity_type)):
            raise TempcfError(
                f'{option}: the {entity_type} ids are spelled like "{example}", and none of the model\'s is. '
                'Write them as integers, for example with astype("Int64") in pandas.'
            )


def check_row_id_spelling(rows: DataFrame, model: StoredModel, option: str) -> None:
    """Reject an unknown id that is a known id with padding or with ".0". Runs one Spark job.

    Args:
        rows: The text columns `user` and `item`. Of the rows that have such an id, MAX_CHECKED_ROWS are looked up.
        model: The model in which the ids will be looked up.
        option: The option that names the source, for the error message.

    Raises:
        TempcfError: If an id is a misspelling of one of the model's.
    """
    is_candidate = F.col("user").rlike(FLOAT_OR_PADDED_ID) | F.col("item").rlike(FLOAT_OR_PADDED_ID)
    candidates = rows.where(is_candidate).limit(MAX_CHECKED_ROWS).collect()
    for entity_type in ("user", "item"):
        ids = pa.array([row[entity_type] for row in candidates], pa.string())
        validate_id_spelling(ids, partial(_mark_known_ids, model, entity_type), FLOAT_OR_PADDED_ID, option, entity_type)


def _iterate_known_ids(model: StoredModel, entity_type: str) -> Iterable[pa.Array]:
    return map(model.read_user_ids, range(model.shard_count)) if entity_type == "user" else [model.item_ids]


def _mark_known_ids(model: StoredModel, entity_type: str, ids: pa.Array) -> np.ndarray:
    masks = [np.asarray(pc.is_in(ids, known_ids)) for known_ids in _iterate_known_ids(model, entity_type)]
    return np.asarray(np.any(masks, axis=0))
