"""Texts and pairs as a decoder's chat template frames them, where sentence-transformers' settings ask for that."""

from collections.abc import Sequence

import numpy as np

from mlmfast.errors import UsageError
from mlmfast.inference.batching import Cutter
from mlmfast.text.tokens import Example, Framer

_UNLIKE_TEXTS = ("0", "1 2 3 4")


class ChatCutter(Cutter):
    """The prompt is the system's message. A text that is cut keeps the template's end, which the model reads."""

    def __call__(self, texts: list[str], pairs: Sequence[str | None] = (), prompt: str = "") -> list[Example]:
        seconds, limit = pairs or [None] * len(texts), self.framer.max_length
        rendered = [self._rendered(text, pair, prompt) for text, pair in zip(texts, seconds, strict=True)]
        ending = self._ending(prompt, has_pair=seconds[0] is not None)[-limit:]
        examples = []
        for ids in self.framer.ids(rendered):
            if is_cut := len(ids) > limit:
                self.cut += 1
                kept = ids[-limit:] if self.framer.tokenizer.truncation_side == "left" else ids[:limit]
                ids = np.concatenate([kept[: limit - len(ending)], ending])
            examples.append(Example(ids, is_cut=is_cut))
        self.texts += len(texts)
        return examples

    def _rendered(self, text: str, pair: str | None, prompt: str) -> str:
        parts = {"user": text} if pair is None else {"query": text, "document": pair}
        parts = ({"system": prompt} if prompt else {}) | parts
        messages = [{"role": role, "content": content} for role, content in parts.items()]
        return self.framer.tokenizer.apply_chat_template(messages, tokenize=False)

    def _ending(self, prompt: str, has_pair: bool) -> np.ndarray:
        """The tokens that follow any text."""
        rendered = [self._rendered(text, text if has_pair else None, prompt) for text in _UNLIKE_TEXTS]
        if rendered[0] == rendered[1]:
            roles = "roles query and document" if has_pair else "role user"
            raise UsageError(f"the checkpoint's chat template leaves out the {roles}, and so would not read the texts")
        shorter, longer = sorted(self.framer.ids(rendered), key=len)
        differences = np.flatnonzero(shorter != longer[len(longer) - len(shorter) :])
        return shorter[differences[-1] + 1 :] if len(differences) else shorter[:0]


def cutter_for(framer: Framer, uses_chat: bool) -> Cutter:
    return ChatCutter(framer) if uses_chat else Cutter(framer)
