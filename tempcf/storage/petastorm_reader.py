"""`--reader petastorm`: reading a shard of ratings through petastorm."""

import warnings

import numpy as np
import pyarrow as pa

from tempcf.errors import TempcfError
from tempcf.storage.paths import StoragePath


def read_with_petastorm(file: StoragePath, columns: list[str], dictionary_columns: list[str]) -> pa.Table:
    """Read a ratings file.

    Args:
        file: The Parquet file of one shard.
        columns: The columns to read, which must include mean_day.
        dictionary_columns: The columns to dictionary-encode.

    Returns:
        The same values that pyarrow reads.

    Raises:
        TempcfError: If petastorm is not installed.
    """
    try:
        from petastorm import make_batch_reader
    except ImportError:
        raise TempcfError(
            "--reader petastorm requires the petastorm package, in a separate environment. See docs/production.md."
        ) from None

    warnings.filterwarnings("ignore", module="petastorm")  # dozens per file, about pyarrow's deprecated interface
    options = {"reader_pool_type": "dummy", "shuffle_row_groups": False}  # the row order defines the users' histories
    with make_batch_reader(file.spark_uri, schema_fields=columns, **options) as reader:
        batches = list(reader)
    arrays = {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in columns}
    # petastorm turns a null number into NaN, and null text into "None", which is also a valid id.
    is_first_row = ~np.isnan(arrays["mean_day"])
    null_masks = {"mean_day": ~is_first_row, "previous_item": is_first_row}
    arrow_columns = {}
    for name, array in arrays.items():
        column = pa.array(array, mask=null_masks.get(name))
        arrow_columns[name] = column.dictionary_encode() if name in dictionary_columns else column
    return pa.table(arrow_columns)
