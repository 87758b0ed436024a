"""Reading and validation of ratings, pairs, item and user attributes, and id lists from any source."""

from tempcf.ingest.attributes import Attributes, read_attributes
from tempcf.ingest.id_lists import read_ids
from tempcf.ingest.pairs import Pairs, read_pairs
from tempcf.ingest.preset_files import find_preset_item_files
from tempcf.ingest.ratings import Ratings, read_ratings
from tempcf.ingest.sources import Source
from tempcf.ingest.validation import RowCounts

__all__ = [
    "Attributes",
    "Pairs",
    "Ratings",
    "RowCounts",
    "Source",
    "find_preset_item_files",
    "read_attributes",
    "read_ids",
    "read_pairs",
    "read_ratings",
]
