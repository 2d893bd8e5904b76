"""Adds the installed transformers' fingerprints to known_code.json: `python -m tests.known_code`.

It prints the names that are new. Read their code, and run the suite under that release, before you commit the file.
"""

import json
import sys

import transformers
from transformers.loss import loss_utils

from mlmfast.models.engine.recognition import KNOWN_CODE, Inspection
from mlmfast.models.engine.submodules import ACTIVATIONS
from mlmfast.models.families import MODEL_TYPES, family_named

_LOSSES = ("ForMaskedLM", "ForTokenClassification", "ForQuestionAnswering")
_NEVER_SKIPPED = ("PreTrainedModel", "ForCausalLM", "LMHeadModel", "CrossAttention", "ContactPredictionHead")


def installed_fingerprints():
    found, written_here = {}, {"loss_utils.fixed_cross_entropy", *(f"loss_utils.{name}Loss" for name in _LOSSES)}

    def note(key, fingerprint):
        if key not in written_here:
            return None
        if fingerprint is not None:
            found[key] = fingerprint
        return True

    modules = [sys.modules[family_named(name).base_class.__module__] for name in MODEL_TYPES.values()]
    classes = [kind for kind in ACTIVATIONS if kind.__module__ == "transformers.activations"]
    for module in modules:
        own = {name: value for name, value in vars(module).items() if _home(value) == module.__name__}
        written_here |= {f"{module.__name__.rpartition('.')[2]}.{name}" for name in own}
        models = (kind for kind in own.values() if isinstance(kind, type) and hasattr(kind, "forward"))
        classes += [kind for kind in models if not kind.__name__.endswith(_NEVER_SKIPPED)]
    for kind in classes:
        written_here |= {f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}.{name}" for name in vars(kind)}

    inspections = [Inspection(note).of_class(kind) for kind in classes]
    for name in _LOSSES:
        inspections.append(Inspection(note).of_function(f"loss_utils.{name}Loss", loss_utils.LOSS_MAPPING[name]))
    assert not (patched := [inspection.changed for inspection in inspections if inspection.changed]), patched
    return found


def _home(value):
    return getattr(getattr(value, "_torchdynamo_inline", value), "__module__", None)


def main():
    table = json.loads(KNOWN_CODE.read_text())
    for key, fingerprint in installed_fingerprints().items():
        if fingerprint not in table["fingerprints"].setdefault(key, []):
            table["fingerprints"][key].append(fingerprint)
            print(key)
    releases = sorted({*table["releases"], transformers.__version__}, key=lambda name: list(map(int, name.split("."))))
    lines = ",\n".join(
        f"  {json.dumps(key)}: {json.dumps(known)}" for key, known in sorted(table["fingerprints"].items())
    )
    KNOWN_CODE.write_text(f'{{"releases": {json.dumps(releases)},\n"fingerprints": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()
