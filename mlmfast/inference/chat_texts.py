"""Texts and pairs as a decoder's chat template frames them, where sentence-transformers' settings ask for that."""

from collections.abc import Sequence

import numpy as np

from mlmfast.errors import UsageError
from mlmfast.inference.cutting import Cutter
from mlmfast.readers.records import Record
from mlmfast.settings import LongTexts
from mlmfast.text.tokens import Example, Framer

_UNLIKE_TEXTS = ("0", "1 2 3 4")


class ChatCutter(Cutter):
    """The prompt is the system's message. A text that is cut keeps the template's end, which the model reads."""

    def _framed(self, records: Sequence[Record], prompt: str) -> list[Example]:
        limit, rendered = self.framer.max_length, [self._rendered(own.text, own.pair, prompt) for own in records]
        ending = self._ending(prompt, has_pair=records[0].pair is not None)[-limit:]
        examples = []
        for ids in self.framer.ids(rendered):
            if is_cut := len(ids) > limit:
                kept = ids[-limit:] if self.framer.tokenizer.truncation_side == "left" else ids[:limit]
                ids = np.concatenate([kept[: limit - len(ending)], ending])
            examples.append(Example(ids, is_cut=is_cut))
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


def cutter_for(framer: Framer, uses_chat: bool, long_texts: LongTexts = LongTexts.CUT) -> Cutter:
    if uses_chat and long_texts is LongTexts.WINDOWS:
        raise UsageError("the checkpoint's texts go through a chat template, so they cannot be read in windows")
    return ChatCutter(framer, long_texts) if uses_chat else Cutter(framer, long_texts)
