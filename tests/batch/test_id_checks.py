"""Ids that misspell the model's are errors, and other unknown ids are not."""

from types import SimpleNamespace

import pyarrow as pa
import pytest

from tempcf.batch.id_checks import check_row_id_spelling
from tempcf.errors import TempcfError

USER_IDS_BY_SHARD = [pa.array(["7", "kept "]), pa.array(["618", "kept"])]
MODEL = SimpleNamespace(shard_count=2, read_user_ids=USER_IDS_BY_SHARD.__getitem__, item_ids=pa.array(["a"]))
VALID_ROWS = [("7", "a"), ("kept ", "a"), ("new ", "b"), ("9.0", "a")]


@pytest.mark.parametrize(
    ("user", "item", "message"),
    [
        ("618     ", "a", 'no user "618     ", but it has "618"'),
        ("618.0", "a", 'no user "618.0", but it has "618"'),
        ("7", " a ", 'no item " a ", but it has "a"'),
    ],
)
def test_only_a_misspelled_known_id_is_an_error(spark, user, item, message):
    rows = spark.createDataFrame([*VALID_ROWS, (user, item)], "user string, item string")
    with pytest.raises(TempcfError, match=message):
        check_row_id_spelling(rows, MODEL, "--recent")
