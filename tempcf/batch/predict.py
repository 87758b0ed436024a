"""Predictions as DataFrame columns: each task passes its Arrow batches to a `Predictor`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from tempcf.batch.model_handle import ModelHandle
from tempcf.features.partitioning import compute_shard_index, repartition_by_user
from tempcf.prediction.dataframes import TimeLike
from tempcf.prediction.predictor import ARROW_TYPES
from tempcf.spark.arrow_tasks import NO_BYTE_LIMIT, spool_output_over_tcp, suppress_broken_pipe

# Large batches spread the cost of a call over more rows; the byte limit guards against wide rows.
ARROW_BATCH_SETTINGS = {
    "spark.sql.execution.arrow.maxRecordsPerBatch": 1 << 18,
    "spark.sql.execution.arrow.maxBytesPerBatch": 64 << 20,
}
MAX_NARROW_COLUMNS = 16
_FIXED_WIDTH_TYPES = (T.NumericType, T.BooleanType, T.DateType, T.TimestampType, T.TimestampNTZType)


@dataclass(frozen=True)
class PairColumns:
    """Names of the input columns. Ids are strings or integers, and the time is in microseconds or null."""

    user: str = "_user"
    item: str = "_item"
    time: str = "_time"


_DEFAULT_COLUMNS = PairColumns()


def get_batch_settings(pairs: DataFrame) -> dict[str, int]:
    """Return the Arrow batch settings for `pairs`. A few fixed-width columns need no byte limit, which is slow."""
    is_fixed_width = all(isinstance(field.dataType, _FIXED_WIDTH_TYPES) for field in pairs.schema)
    if is_fixed_width and len(pairs.columns) <= MAX_NARROW_COLUMNS:
        return ARROW_BATCH_SETTINGS | NO_BYTE_LIMIT
    return ARROW_BATCH_SETTINGS


def add_predictions(
    pairs: DataFrame,
    model_handle: ModelHandle,
    output_names: Mapping[str, str],
    as_of: TimeLike = None,
    columns: PairColumns = _DEFAULT_COLUMNS,
    retained_columns: list[str] | None = None,
) -> DataFrame:
    """Add the predictor's output columns to `pairs`.

    Args:
        pairs: The rows to score.
        model_handle: The model.
        output_names: Maps each predictor column to add to its name in the result.
        as_of: The date of the rows whose time is null, or None for the model's default.
        columns: The columns of `pairs` that contain the user, the item and the time.
        retained_columns: The columns of `pairs` to keep. Defaults to all.

    Returns:
        A lazy DataFrame with the retained columns, followed by the added ones.
    """
    retained = pairs.columns if retained_columns is None else retained_columns
    explain = any(name.startswith("term_") for name in output_names)
    column_types = model_handle.get_output_columns(explain)
    arrow_types = {name: ARROW_TYPES[column_types[name]] for name in output_names}
    default_time = model_handle.resolve_as_of(as_of)

    # mapInArrow and column references fail on a name that contains a dot.
    aliases = {name: f"c{index}" for index, name in enumerate(pairs.columns)}
    pairs = pairs.toDF(*aliases.values())
    is_sharded = model_handle.requires_sharding
    if is_sharded:
        shard_count = model_handle.model.shard_count
        pairs = repartition_by_user(pairs, shard_count, aliases[columns.user])
        pairs = pairs.withColumn("shard", compute_shard_index(aliases[columns.user], shard_count))
    added_fields = [T.StructField(name, from_arrow_type(arrow_type)) for name, arrow_type in arrow_types.items()]
    schema = T.StructType([*(pairs.schema[aliases[name]] for name in retained), *added_fields])

    def score_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            inputs = {name: batch[alias] for name, alias in aliases.items()}
            predictor = model_handle.get_predictor(pc.unique(batch["shard"]).to_pylist() if is_sharded else None)
            times = inputs[columns.time].fill_null(default_time).to_numpy()
            outputs = predictor.score(inputs[columns.user], inputs[columns.item], times, explain)
            added_arrays = [pa.array(outputs[name], arrow_type) for name, arrow_type in arrow_types.items()]
            yield pa.record_batch([*(inputs[name] for name in retained), *added_arrays], schema.names)

    scored = pairs.mapInArrow(suppress_broken_pipe(spool_output_over_tcp(score_batches)), schema)
    return scored.toDF(*retained, *output_names.values())
