"""A model's prediction as a formula."""

from tempcf.models.spec import ModelSpec


def format_formula(model: ModelSpec) -> str:
    """Return the prediction of `model`, in the notation of docs/models.md."""
    products = {product.product: product for product in model.products}
    formulas = [term.format_formula(products) for term in model.terms]
    return " + ".join(["mu", *filter(None, formulas)])
