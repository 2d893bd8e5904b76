"""The names by which a column is recognised, as `plain_name` gives them."""

import unicodedata

WORDS_NAMES = ("tokens", "words")
TEXT_NAMES = (
    *("text", "sentence", "content", "document", "review", "tweet", *WORDS_NAMES, "input_ids"),
    *("sentence1", "sentence_1", "sentence_a", "text1", "text_a", "premise", "question1"),
)
PAIR_NAMES = (
    *("sentence2", "sentence_2", "sentence_b", "text2", "text_b"),
    *("text_pair", "pair", "hypothesis", "question2"),
)
# These hold text too, but do not say whether it is the only one, the first or the second.
OTHER_TEXT_NAMES = ("question", "query", "title", "headline", "aspect", "context", "passage", "body", "abstract")
SPANS_NAMES = ("entities", "spans")
TAGS_NAMES = ("ner_tags", "pos_tags", "upos")
LABEL_NAMES = (
    *("label", "labels", "gold_label", "class", "category", "sentiment", "target", "score", "similarity"),
    *("tag", "tags", *TAGS_NAMES),
)
ID_NAMES = ("id", "idx", "index", "", "unnamed:_0", "__index_level_0__")  # The last three are pandas' index.


def plain_name(name: str) -> str:
    return "_".join(unicodedata.normalize("NFC", name).casefold().split())
