"""Parsing of `--config` files and `--set` assignments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tempcf.errors import TempcfError
from tempcf.settings.job import normalize_setting_name


def read_config(path: str) -> dict[str, Any]:
    """Read a YAML config file.

    Args:
        path: A local path or a URI.

    Returns:
        The file's values by name, with `-` in names replaced by `_`.

    Raises:
        TempcfError: If the file cannot be read, or is not a YAML mapping.
    """
    import yaml  # most runs have no config file

    try:
        if "://" in path:
            from tempcf.storage.paths import StoragePath

            content = StoragePath(path).read_bytes()
        else:
            content = Path(path).read_bytes()
        values = yaml.safe_load(content) or {}
    except (OSError, yaml.YAMLError) as error:
        raise TempcfError(f"Cannot read --config: {_format_on_one_line(error)}") from None
    if not isinstance(values, dict):
        raise TempcfError(f"--config {path} must be a YAML mapping, with lines of `name: value`.")
    return {normalize_setting_name(name): value for name, value in values.items()}


def apply_assignments(values: Mapping[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Override `values` with the arguments of `--set`.

    Args:
        values: Values by name. The mapping is not modified.
        assignments: Strings of the form KEY=VALUE. A key that starts with `spark.` is a Spark property. A value that
            starts with `[` or `{` is parsed as YAML; any other stays a string, which its setting converts.

    Returns:
        The merged values.

    Raises:
        TempcfError: If an assignment has no `=`, or invalid YAML.
    """
    merged = dict(values)
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise TempcfError(f"Invalid --set {assignment}: expected key=value.")
        if name.startswith("spark."):
            merged["spark"] = {**merged.get("spark", {}), name: value}
        else:
            merged[normalize_setting_name(name)] = _parse_yaml_value(value) if value.startswith(("[", "{")) else value
    return merged


def _parse_yaml_value(text: str) -> Any:
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise TempcfError(f"--set: cannot parse {text} as YAML: {_format_on_one_line(error)}") from None


def _format_on_one_line(error: Exception) -> str:
    return " ".join(str(error).split())
