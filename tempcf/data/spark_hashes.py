"""Vectorized numpy equivalents of Spark's `xxhash64` and `hash`, so that code without Spark shards and orders alike.

Spark hashes several columns by using each column's hash as the seed of the next. Ids are hashed as UTF-8 text.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

SPARK_SEED = 42
BLOCK_ROWS = 1 << 15  # the intermediate arrays of a block stay in the CPU cache

_PRIME_1 = 0x9E3779B185EBCA87
_PRIME_2 = 0xC2B2AE3D27D4EB4F
_PRIME_3 = 0x165667B19E3779F9
_PRIME_4 = 0x85EBCA77C2B2AE63
_PRIME_5 = 0x27D4EB2F165667C5

# Takes a byte offset and a numpy type, and returns the value at that offset in each of several equally long ids.
_WordReader = Callable[[int, str], np.ndarray]


def compute_user_hashes(user_ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return Spark's `xxhash64(user)` as int64, for each of the non-null text `user_ids`."""
    seeds = np.full(len(user_ids), SPARK_SEED, np.uint64)
    return _hash_text(_compute_xxhash64, seeds, user_ids).view(np.int64)


def compute_pair_hashes(
    user_hashes: np.ndarray, item_ids: pa.Array | pa.ChunkedArray, item_indices: np.ndarray | None = None
) -> np.ndarray:
    """Compute Spark's `xxhash64(user, item)`.

    Args:
        user_hashes: For each row, the result of `compute_user_hashes` for its user.
        item_ids: Non-null text ids: one per row, or the distinct ids if `item_indices` is passed.
        item_indices: For each row, the index of its item in `item_ids`.

    Returns:
        An int64 hash per row.
    """
    return _hash_text(_compute_xxhash64, user_hashes.view(np.uint64), item_ids, item_indices).view(np.int64)


def compute_shard_indices(user_ids: pa.Array | pa.ChunkedArray, shard_count: int) -> np.ndarray:
    """Return Spark's `pmod(hash(user), shard_count)` as int32, for each of the non-null text `user_ids`."""
    seeds = np.full(len(user_ids), SPARK_SEED, np.uint32)
    return _hash_text(_compute_murmur3, seeds, user_ids).view(np.int32) % shard_count


def extend_hashes(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return Spark's `xxhash64(*columns, values)`, from the int64 `hashes` of `columns` and 4- or 8-byte `values`."""
    seeds = hashes.view(np.uint64)
    return _compute_xxhash64(seeds, lambda offset, dtype: values.view(dtype), values.itemsize).view(np.int64)


def _hash_text(
    hash_bytes: Callable[[np.ndarray, _WordReader, int], np.ndarray],
    seeds: np.ndarray,
    ids: pa.Array | pa.ChunkedArray,
    id_indices: np.ndarray | None = None,
) -> np.ndarray:
    """Apply `hash_bytes` to the ids, in groups of equal byte length, whose rows all take the same steps."""
    hashes = np.empty_like(seeds)
    if not len(seeds):
        return hashes
    ids = ids.cast(pa.large_string())
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.combine_chunks()
    _, offset_buffer, data = ids.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(ids) + 1, 8 * ids.offset)
    id_lengths = np.diff(offsets)
    if id_indices is None:
        id_indices = np.arange(len(ids))
    for block_start in range(0, len(seeds), BLOCK_ROWS):
        block_ids = id_indices[block_start : block_start + BLOCK_ROWS]
        lengths = id_lengths[block_ids]
        for length in np.flatnonzero(np.bincount(lengths)).tolist():
            rows = np.flatnonzero(lengths == length)
            read_words = _create_word_reader(data, offsets[block_ids[rows]])
            hashes[block_start + rows] = hash_bytes(seeds[block_start + rows], read_words, length)
    return hashes


def _create_word_reader(data: pa.Buffer, starts: np.ndarray) -> _WordReader:
    def read_words(offset: int, dtype: str) -> np.ndarray:
        word_count = data.size - np.dtype(dtype).itemsize + 1
        words: np.ndarray = np.ndarray(word_count, dtype, data, strides=(1,))  # one word begins at every byte
        return words[starts + offset]

    return read_words


def _rotate_left(values: np.ndarray, bit_count: int) -> np.ndarray:
    return np.asarray((values << bit_count) | (values >> (8 * values.itemsize - bit_count)))


def _apply_round(accumulator: np.ndarray | int, words: np.ndarray) -> np.ndarray:
    return _rotate_left(accumulator + words * _PRIME_2, 31) * _PRIME_1


def _compute_xxhash64(seeds: np.ndarray, read_words: _WordReader, length: int) -> np.ndarray:
    """XXH64 of inputs of `length` bytes: 32-byte stripes, then 8-byte words, a 4-byte word, and single bytes."""
    offset = length - length % 32
    if offset:
        accumulators = [seeds + _PRIME_1 + _PRIME_2, seeds + _PRIME_2, seeds, seeds - _PRIME_1]
        for word_index in range(offset // 8):
            lane = word_index % 4
            accumulators[lane] = _apply_round(accumulators[lane], read_words(8 * word_index, "<u8"))
        state = np.add.reduce(list(map(_rotate_left, accumulators, (1, 7, 12, 18))))
        for accumulator in accumulators:
            state = (state ^ _apply_round(0, accumulator)) * _PRIME_1 + _PRIME_4
        state += length
    else:
        state = seeds + (_PRIME_5 + length)
    while offset + 8 <= length:
        state = _rotate_left(state ^ _apply_round(0, read_words(offset, "<u8")), 27) * _PRIME_1 + _PRIME_4
        offset += 8
    if offset + 4 <= length:
        state = _rotate_left(state ^ (read_words(offset, "<u4").astype(np.uint64) * _PRIME_1), 23) * _PRIME_2 + _PRIME_3
        offset += 4
    for byte_offset in range(offset, length):
        state = _rotate_left(state ^ (read_words(byte_offset, "u1").astype(np.uint64) * _PRIME_5), 11) * _PRIME_1
    state = (state ^ (state >> 33)) * _PRIME_2
    state = (state ^ (state >> 29)) * _PRIME_3
    return np.asarray(state ^ (state >> 32))


def _compute_murmur3(seeds: np.ndarray, read_words: _WordReader, length: int) -> np.ndarray:
    """Murmur3 x86_32 as in Spark, which departs from the reference: each trailing byte is a sign-extended word."""
    aligned_length = length - length % 4
    fields = [(offset, "<u4") for offset in range(0, aligned_length, 4)]
    fields += [(offset, "i1") for offset in range(aligned_length, length)]
    state = seeds
    for offset, dtype in fields:
        mixed_words = _rotate_left(read_words(offset, dtype).astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotate_left(state ^ mixed_words, 13) * 5 + 0xE6546B64
    state = state ^ length
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return np.asarray(state ^ (state >> 16))
