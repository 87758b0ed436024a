"""Field types that several settings classes use."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def parse_list(value: Any) -> Any:
    """Convert `value` to a list if it is a comma-separated string or one integer; return any other value unchanged."""
    if isinstance(value, str):
        return [entry.strip() for entry in value.split(",") if entry.strip()]
    return [value] if isinstance(value, int) else value


NameList = Annotated[list[str], BeforeValidator(parse_list)]
# The upper bound is that of Spark's BIGINT, in which the random holdout hashes the seed.
Seed = Annotated[
    int, Field(ge=0, lt=2**63, description="random seed; the same seed, workers and threads give the same CPU result")
]
