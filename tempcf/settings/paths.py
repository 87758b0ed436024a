"""Path resolution for all inputs and outputs, in Spark and outside it. It accesses no storage."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tempcf.errors import TempcfError

TABLE_PREFIX = "table:"
GLOB_CHARACTERS = re.compile(r"[\\*?\[\]{}]")

_SCHEME = re.compile(r"([a-zA-Z][\w+.-]*):(.*)", re.DOTALL)
# A "?" that no "key=" follows is a glob character, not the start of a query.
_QUERY = re.compile(r"\?(?=[^\s=/]*=)")
_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}
_BUCKET_SCHEMES = {"s3", "gs", "abfs", "abfss", "wasb", "wasbs"}
_KNOWN_SCHEMES = _BUCKET_SCHEMES | {"file", "hdfs", "viewfs", "dbfs"}


class ResolvedPath(NamedTuple):
    """The normalized components of a path. `scheme` is empty for a local path, and `path` is absolute."""

    scheme: str
    authority: str
    path: str
    query: str

    @property
    def spark_uri(self) -> str:
        """The URI for Spark, without credentials. It always has a scheme, since `fs.defaultFS` may be HDFS."""
        scheme = {"": "file", "s3": "s3a"}.get(self.scheme, self.scheme)
        uri = f"{scheme}://{self.authority}{self.path}"
        return redact_secrets(uri) if self.scheme else uri


def resolve_path(text: str) -> ResolvedPath:
    """Resolve a path or URI.

    Args:
        text: `SCHEME://AUTHORITY/PATH`, `SCHEME:/PATH` for the scheme's default authority, or a local path.
            Schemes are case-insensitive. A `file:` URI is percent-decoded.

    Returns:
        The normalized components.

    Raises:
        TempcfError: If `text` is empty, names a catalog table or is a malformed URI.
    """
    if not text:
        raise TempcfError("A path is empty. Pass a directory or a URI.")
    if text.lower().startswith(TABLE_PREFIX):
        raise TempcfError(
            f"{text} names a catalog table, but a path is required here. Only `table:NAME` inputs and the --out of "
            "score and recommend can be tables. Pass a directory or a URI."
        )
    match = _SCHEME.fullmatch(text)
    if match is None:
        return _resolve_local_path(Path(text).expanduser())
    scheme = _SCHEME_ALIASES.get(match[1].lower(), match[1].lower())
    remainder = match[2]
    if scheme not in _KNOWN_SCHEMES and not remainder.startswith("/"):  # such as "export-12:30.csv"
        return _resolve_local_path(Path(text))

    query = ""
    if scheme != "file" and _QUERY.search(remainder):
        remainder, query = _QUERY.split(remainder, maxsplit=1)
    authority = ""
    path = remainder
    if remainder.startswith("//"):
        authority, separator, path = remainder[2:].partition("/")
        path = separator + path

    if scheme == "file":
        if authority not in ("", "localhost") or not path:
            raise TempcfError(f"{text} is not a valid file URI. Write file:///ABSOLUTE/PATH, or omit the scheme.")
        return _resolve_local_path(Path(unquote(path)))
    if not authority and (scheme in _BUCKET_SCHEMES or not path.startswith("/")):
        prefix = f"{match[1]}://" if scheme in _BUCKET_SCHEMES else f"{match[1]}:/"
        suggestion = redact_secrets(prefix + path.lstrip("/"))
        raise TempcfError(
            f"A {match[1]}: URI must start with {prefix}. Write {suggestion}, or start a local path with ./"
        )
    return ResolvedPath(scheme, authority, re.sub("/+", "/", path).rstrip("/"), query)


def _resolve_local_path(path: Path) -> ResolvedPath:
    return ResolvedPath("", "", "/" + os.path.normpath(path.absolute()).lstrip("/"), "")


def redact_secrets(text: str) -> str:
    """Return `text` without the `key:secret@` and the query of each URI in it."""
    text = re.sub(r"(?<=://)[^/\s:@]*:[^\s@]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s=/]*=\S*", r"\1", text)


def escape_glob(path: str) -> str:
    """Return `path` with its glob characters escaped, since Spark treats every path that it reads as a glob."""
    return GLOB_CHARACTERS.sub(r"\\\g<0>", path)
