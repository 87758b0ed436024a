"""Recognition of a public data set by its file names, and lookup of the item files beside its ratings."""

import posixpath
import re

from pyspark.sql import SparkSession

from tempcf.ingest.hadoop_files import HadoopFileSystem
from tempcf.ingest.presets import PRESETS, HeaderlessFileSpec, Preset
from tempcf.ingest.raw_table import RawTable, ReadOptions
from tempcf.ingest.source_file import FileHead, SourceFile
from tempcf.spark.errors import translate_spark_errors


@translate_spark_errors
def find_preset_item_files(spark: SparkSession, ratings: RawTable) -> list[str]:
    """Return the paths of the item files of the preset of `ratings`, found through `spark`. Empty if it has none."""
    if not ratings.preset:
        return []
    filesystem = HadoopFileSystem(spark)
    searched = set()
    item_paths = []
    for file in ratings.files:
        subset_match = re.match(ratings.preset.subset, file.name)
        names = tuple(name.format(subset_match[1] if subset_match else "") for name in ratings.preset.item_files)
        search_key = (posixpath.dirname(file.uri), names)
        if search_key in searched:
            continue
        searched.add(search_key)
        path = next(filter(None, (filesystem.find_sibling(file, name) for name in names)), None)
        if path and path not in item_paths:
            item_paths.append(path)
    return item_paths


def find_preset_by_file_name(filesystem: HadoopFileSystem, file: SourceFile) -> Preset | None:
    """Return the preset whose ratings are named like `file` and whose companion is on `filesystem`, or None."""
    for preset in PRESETS:
        is_name_match = preset.ratings_name and re.fullmatch(preset.ratings_name, file.name)
        if is_name_match and _has_companion(filesystem, file, preset):
            return preset
    return None


def find_headerless_spec(
    filesystem: HadoopFileSystem, head: FileHead, options: ReadOptions
) -> tuple[Preset, HeaderlessFileSpec] | None:
    """Recognize a preset's headerless item or user file.

    Args:
        filesystem: Access to the file's directory.
        head: The file's first bytes.
        options: How to open it. Positional column names disable recognition.

    Returns:
        The preset and the file's specification, or None.
    """
    if options.column_mapping.positional_names:
        return None
    first_line = head.data.partition(b"\n")[0].decode("utf-8-sig", "replace").strip()
    for preset in PRESETS:
        for spec in preset.headerless_files:
            if not re.fullmatch(spec.first_line, first_line) or not options.column_mapping.is_header(spec.columns):
                continue
            if preset is options.preset:
                return preset, spec
            if spec.name == head.file.name and _has_companion(filesystem, head.file, preset):
                return preset, spec
    return None


def _has_companion(filesystem: HadoopFileSystem, file: SourceFile, preset: Preset) -> bool:
    return preset.companion is None or filesystem.find_sibling(file, preset.companion) is not None
