"""Settings of the generate job. Each is also an option: --ratings-count, --planted, and so on."""

from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tempcf.settings.fields import Seed

Effect = Literal[
    "item-drift", "user-drift", "day-mood", "taste-drift", "previous-item", "better-items", "better-matching", "jump"
]
DEFAULT_EFFECTS: tuple[Effect, ...] = get_args(Effect)[:5]
NETFLIX_RATINGS = 100_000_000
NETFLIX_USERS = 480_000
NETFLIX_ITEMS = 17_770


class GenerationSettings(BaseModel):
    """The size, the skew and the simulated temporal effects of a synthetic dataset."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    ratings_count: int = Field(default=1_000_000, ge=1, description="number of ratings")
    seed: Seed = 0
    user_count: int | None = Field(
        default=None, ge=1, lt=2**31, description="number of users (default: 480,000 at 100 M ratings)"
    )
    item_count: int | None = Field(
        default=None, ge=1, le=10**7, description="number of items (default: 17,770 at 100 M ratings)"
    )
    skew: Literal["none", "user", "item"] = Field(
        default="none", description="assign 5% of all ratings to one user or item"
    )
    planted: tuple[Effect, ...] = Field(
        default=DEFAULT_EFFECTS,
        description="temporal effects to simulate, comma-separated: "
        f"{', '.join(get_args(Effect))}; usual (the first five); or none",
    )

    @property
    def effective_user_count(self) -> int:
        """`user_count`, or a sublinear default: MovieLens has fewer users than Netflix, and fewer ratings per user."""
        return self.user_count or max(1, round(NETFLIX_USERS * (self.ratings_count / NETFLIX_RATINGS) ** 0.85))

    @property
    def effective_item_count(self) -> int:
        """`item_count`, or a default that grows sublinearly with `ratings_count`."""
        return self.item_count or round(NETFLIX_ITEMS * (self.ratings_count / NETFLIX_RATINGS) ** 0.4)

    @field_validator("planted", mode="before")
    @classmethod
    def _parse_effects(cls, value: Any) -> Any:
        names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        if not isinstance(names, list | tuple):
            return value
        effects: list[Any] = []
        for name in names:
            if name == "usual":
                effects.extend(DEFAULT_EFFECTS)
            elif name != "none":
                effects.append(name)
        return effects

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        user_count = self.effective_user_count
        item_count = self.effective_item_count
        if not user_count <= self.ratings_count <= user_count * item_count:
            raise ValueError(
                f"{user_count:,} users and {item_count:,} items cannot have {self.ratings_count:,} ratings: "
                "each user rates at least one item, and each item once. Change --user-count or --item-count"
            )
        return self
