"""Tiny checkpoints with sentence-transformers' files."""

import json

import transformers

from tests.helpers import corpora


def sentence_checkpoint(folder, modules=("Transformer", "Pooling"), **pooling):
    corpora.checkpoint(folder, transformers.BertModel)
    transformers.BertTokenizer(corpora.tokenizer().get_vocab(), do_lower_case=False).save_pretrained(folder)
    (folder / "1").mkdir()
    listed = [
        {"idx": at, "name": str(at), "path": str(at or ""), "type": f"sentence_transformers.models.{own}"}
        for at, own in enumerate(modules)
    ]
    files = {
        "modules.json": listed,
        "sentence_bert_config.json": {"max_seq_length": 30, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"query": "ku "}, "default_prompt_name": "query"},
        "1/config.json": {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": False} | pooling,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
