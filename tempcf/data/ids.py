"""User and item ids: their text form, and their indices."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tempcf.errors import TempcfError

LARGEST_EXACT_DOUBLE = 2**53
LARGEST_EXACT_FLOAT = 2**24
INTEGER_PATTERN = r"^(0|-?[1-9]\d*)$"  # the canonical text of an integer
# The two groups of these patterns capture the id. An integer that is spelled as a float:
FLOAT_SPELLED_ID = r"^(-?)(\d+)\.0+$"
# The same, or the white space around an id, as in a CHAR column.
FLOAT_OR_PADDED_ID = rf"{FLOAT_SPELLED_ID}|^\s+|\s+$"
# An id in quotes or brackets, or before a comment; and an integer that is spelled as a float, or followed by more.
DECORATED_ID = r"""^(?:(-?\d+)(?:\.0+|(?:\s+\d+)+)|[\s'"\[(]*(.*?)[\s'"\]),;]*(?:\s#.*)?)$"""
_INTEGRAL_DECIMAL = r"^(?:(-?\d+)\.0+|(0)E[-+]\d+)$"  # Arrow formats a zero of scale 8 as "0E-8"
SMALL_BATCH_ROWS = 64  # below this many ids, deduplicating or sorting them costs more than it saves
_MAX_INT64_LENGTH = len(str(-(2**63)))


def to_text_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Convert ids to the text by which they are matched.

    Args:
        ids: Ids of any type. A float or a decimal stands for the integer that it represents exactly.

    Returns:
        A string array. Nulls stay null.

    Raises:
        TempcfError: If a float has a fraction, or is too large to represent an integer exactly.
    """
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.combine_chunks()
    if pa.types.is_dictionary(ids.type):
        ids = ids.dictionary_decode()
    if pa.types.is_decimal(ids.type):
        return pc.replace_substring_regex(ids.cast(pa.string()), _INTEGRAL_DECIMAL, r"\1\2")
    if pa.types.is_floating(ids.type):
        values = ids.drop_null().to_numpy()
        limit = LARGEST_EXACT_DOUBLE if ids.type == pa.float64() else LARGEST_EXACT_FLOAT
        invalid_values = values[(values % 1 != 0) | (np.abs(values) >= limit)]
        if len(invalid_values):
            raise TempcfError(
                f"Invalid id {invalid_values[0]}: a float id must be an exact integer. Pass ids as text or integers."
            )
        ids = ids.cast(pa.int64())
    return ids.cast(pa.string())


def validate_id_spelling(
    ids: pa.Array | pa.ChunkedArray, is_known: Callable[[pa.Array], np.ndarray], pattern: str, label: str, entity: str
) -> None:
    """Reject an unknown id that is a misspelling of a known id.

    Args:
        ids: Ids of any type.
        is_known: Returns the mask of the text ids that the model has.
        pattern: The misspellings to detect: FLOAT_SPELLED_ID, FLOAT_OR_PADDED_ID or DECORATED_ID.
        label: The parameter or option that `ids` came from.
        entity: "user" or "item".

    Raises:
        TempcfError: If an id is unknown, but the part of it that `pattern` captures is known.
    """
    if not len(ids) or pa.types.is_primitive(ids.type):
        return
    text_ids = to_text_ids(ids)
    text_ids = pc.unique(text_ids.filter(pc.match_substring_regex(text_ids, pattern)))
    if not len(text_ids):
        return
    unknown_ids = text_ids.filter(~is_known(text_ids))
    undecorated_ids = pc.replace_substring_regex(unknown_ids, pattern, r"\1\2")
    misspelled = np.flatnonzero(is_known(undecorated_ids))
    if len(misspelled):
        index = int(misspelled[0])
        raise TempcfError(
            f'{label}: the model has no {entity} "{unknown_ids[index]}", but it has "{undecorated_ids[index]}". '
            "Pass one id per line or element, spelled as in the ratings."
        )


class IdIndex:
    """A callable that maps ids to their indices. Its hash tables are built on first use."""

    def __init__(self, ids: pa.Array) -> None:
        """Index `ids`, which are distinct and text."""
        self.ids = ids

    def __call__(self, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Look up ids by their text.

        Args:
            ids: Ids of any type.

        Returns:
            The int32 index of each in `self.ids`, or -1 if it is null or unknown.

        Raises:
            TempcfError: If a float id is not an exact integer.
        """
        if isinstance(ids, pa.ChunkedArray):
            ids = ids.combine_chunks()
        if len(ids) < SMALL_BATCH_ROWS:
            index = self._text_index
            texts = to_text_ids(ids).to_pylist()
            return np.array([index.get_loc(text) if text in index else -1 for text in texts], np.int32)
        if pa.types.is_signed_integer(ids.type) and not ids.null_count:
            integer_index, positions = self._integer_index
            return positions.take(integer_index.get_indexer(ids.cast(pa.int64()).to_numpy()))
        encoded = pc.dictionary_encode(ids)
        distinct_indices = self._text_index.get_indexer(to_text_ids(encoded.dictionary).to_numpy(zero_copy_only=False))
        codes = encoded.indices.cast(pa.int32()).fill_null(-1).to_numpy()
        return np.append(distinct_indices, -1).astype(np.int32)[codes]

    @cached_property
    def _text_index(self) -> pd.Index:
        return _build_index(self.ids.to_numpy(zero_copy_only=False))

    @cached_property
    def _integer_index(self) -> tuple[pd.Index, np.ndarray]:
        """An index of the ids that are the text of an int64, and their positions in `self.ids` followed by -1."""
        is_short = pc.less_equal(pc.binary_length(self.ids), _MAX_INT64_LENGTH)
        positions = pc.indices_nonzero(pc.and_(is_short, pc.match_substring_regex(self.ids, INTEGER_PATTERN)))
        decimals = self.ids.take(positions).cast(pa.decimal128(_MAX_INT64_LENGTH))
        integers = decimals.cast(pa.int64(), safe=False)
        is_in_range = pc.equal(integers.cast(decimals.type), decimals)
        index = _build_index(integers.filter(is_in_range).to_numpy())
        return index, np.append(positions.filter(is_in_range).cast(pa.int32()), np.int32(-1))


def _build_index(values: np.ndarray) -> pd.Index:
    """pandas fills an index's hash table on first use, which is not thread-safe, so fill it before it is shared."""
    index = pd.Index(values)
    index.get_indexer(values[:1])
    return index
