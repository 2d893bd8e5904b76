"""Token stores of the made-up language."""

from mlmfast.corpus import store as stores
from mlmfast.settings import TableOptions
from mlmfast.text.tokens import Framer
from tests.helpers import corpora

TOKENIZER, OPTIONS = corpora.tokenizer(), TableOptions()


def store_of(folder, content, max_length=24, name="a.txt", tokenizer=TOKENIZER):
    (path := folder / name).write_text(content)
    framer = Framer(tokenizer, max_length)
    return stores.open_store([path], OPTIONS, framer, stores.text_fingerprint([path], OPTIONS)), framer


def texts_of(examples):
    return [
        " ".join(TOKENIZER.convert_ids_to_tokens(examples.example(at, "").input_ids.tolist()))
        for at in range(len(examples))
    ]
