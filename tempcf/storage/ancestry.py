"""Hashes of the ratings that a model's warm-start ancestors were trained on and that its histories lack.

With the histories, they cover every rating that has influenced the model. The files are not sharded by user.
"""

from collections.abc import Iterator

import numpy as np

from tempcf.storage.model_io import StoredModel
from tempcf.storage.paths import StoragePath
from tempcf.storage.safetensors_io import map_arrays, write_arrays

DIRECTORY = "ancestors"


def write_ancestor_hashes(model_directory: StoragePath, name: str, hashes: np.ndarray) -> None:
    """Write the distinct `hashes`, ascending, to the file `name` in `model_directory`, unless there are none."""
    if len(hashes):
        write_arrays(model_directory / DIRECTORY / f"{name}.safetensors", {"hashes": np.unique(hashes.view(np.int64))})


def list_ancestor_files(model: StoredModel) -> list[str]:
    """Return the names of `model`'s files of ancestor hashes."""
    return sorted(name for name in model.manifest.files if name.startswith(f"{DIRECTORY}/"))


def read_ancestor_hashes(model: StoredModel, names: list[str]) -> Iterator[np.ndarray]:
    """Yield the ascending int64 hashes in each of the files `names` of `model`."""
    return (map_arrays(model.get_file(name))["hashes"] for name in names)


def has_unrecorded_ancestors(model: StoredModel) -> bool:
    """Return whether `model` descends from a warm start of format version 1, which recorded no ancestors."""
    if model.manifest.ancestors_recorded is None:
        return bool(model.manifest.settings["warm_start"])
    return not model.manifest.ancestors_recorded
