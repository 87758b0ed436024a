"""The stored form of terms, their validation, and the declarations of keys."""

import pickle

import pytest

from tempcf.errors import TempcfError
from tempcf.models.formulas import format_formula
from tempcf.models.keys import KEYS, KeySpec
from tempcf.models.registry import build_registry, get_model_spec
from tempcf.models.spec import ModelSpec
from tempcf.models.terms import TERM_TYPES, Bias, ItemNeighbors, Network, Product, TemporalResiduals


def test_stored_keys_of_terms():
    terms = [Bias("user"), Product("p", 2, ("user",), ("item",)), Network("p"), ItemNeighbors(), TemporalResiduals()]
    assert tuple(map(type, terms)) == TERM_TYPES
    assert [term.to_json() for term in terms] == [
        {"bias": "user"},
        {"product": "p", "rank": 2, "left": ("user",), "right": ("item",), "constant": 0.0, "added": True},
        {"network": "p", "hidden": (32, 16), "embeds": ("item_features", "user_features")},
        {"neighbours": 200, "decays": False},
        {"nearby": 16},
    ]


@pytest.mark.parametrize("name", build_registry(4))
def test_json_and_pickle_round_trips(name):
    spec = get_model_spec(name, 4)
    for restored in (ModelSpec.from_json(spec.to_json()), pickle.loads(pickle.dumps(spec))):
        assert restored.terms == spec.terms
        assert restored.tables == spec.tables


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([{"bias": "item", "rank": 2}], "Invalid entry in `terms`"),
        ([{"bias": "user"}], "declared twice"),
        ([{"bias": "weather"}], "'weather' is not a key"),
        ([{"bias": "user*dev+history"}], "only user and item take priors"),
        ([{"nearby": "many"}], "nearby: Input should be a valid integer"),
        ([{"nearby": 0}], "1-100"),
        ([{"neighbours": 2001}], "1-2000"),
        ([{"nearby": 4}, {"neighbours": 4}], "one term of neighbours or nearby"),
    ],
)
def test_invalid_terms_are_rejected(terms, message):
    with pytest.raises(TempcfError, match=message):
        ModelSpec.from_json([{"bias": "user"}, *terms])


def test_removing_the_time_components_leaves_a_static_model():
    spec = get_model_spec("combined", 4)
    assert spec.records_epoch_residuals
    static_spec = spec.remove_components(spec.time_component_names)
    assert static_spec.residual_term is None
    assert not static_spec.records_epoch_residuals
    assert not static_spec.required_columns


def test_formula_follows_the_declaration_and_effects_follow_the_term_types():
    spec = ModelSpec(TemporalResiduals(), Product("scale", 1, ("user",), ("item",), constant=1), Bias("user*dev"))
    assert format_formula(spec) == "mu + nearby(u,t) + (1 + c[u]) . (b[i]) + alpha[u]*dev(u,t)"
    assert list(spec.effects.items()) == [("bias.user*dev", "drift"), ("scale", "item"), ("nearby", "mood")]


def test_key_names_are_identifiers():
    assert all(name.isidentifier() for name in KEYS)


def test_a_shared_key_requires_a_table_size():
    with pytest.raises(ValueError, match="table_size is required"):
        KeySpec("holiday", "holiday(t)", "season")
