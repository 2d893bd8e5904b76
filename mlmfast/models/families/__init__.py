"""The registry of families. Each is one module here, with the name that transformers gives its own."""

from importlib import import_module

from mlmfast.models.engine.family import Family

# A config's `model_type`, and the module. They load on first use, since each imports one of transformers' models.
MODEL_TYPES = {
    "albert": "albert",
    "bert": "bert",
    "camembert": "camembert",
    "deberta-v2": "deberta_v2",
    "distilbert": "distilbert",
    "electra": "electra",
    "esm": "esm",
    "esmc": "esmc",
    "eurobert": "eurobert",
    "gte": "gte",
    "jina_embeddings_v3": "jina_embeddings_v3",
    "modernbert": "modernbert",
    "mpnet": "mpnet",
    "nomic_bert": "nomic_bert",
    "roberta": "roberta",
    "xlm-roberta": "xlm_roberta",
}
_BY_STOCK_MODULE = {f"transformers.models.{name}.modeling_{name}": name for name in MODEL_TYPES.values()}


class UnknownLayout(Exception):
    """This release of transformers lacks a class that the family's file names."""


def family_named(module: str) -> Family:
    try:
        return import_module(f"{__name__}.{module}").FAMILY
    except (AttributeError, ImportError) as error:
        raise UnknownLayout(f"this release of transformers has other classes than mlmfast knows ({error})") from error


def family_or_none(model_type: str) -> Family | None:
    try:
        return family_named(MODEL_TYPES[model_type]) if model_type in MODEL_TYPES else None
    except UnknownLayout:
        return None


def family_of_class(stock: type) -> Family | None:
    """The family of the nearest ancestor that has one."""
    homes = (ancestor.__module__ for ancestor in stock.__mro__ if "_stock_class" not in vars(ancestor))
    return next((family_named(_BY_STOCK_MODULE[home]) for home in homes if home in _BY_STOCK_MODULE), None)
