"""Masked-LM training in plain transformers. test_imports.py runs it as it is, and with its imports changed."""

from pydoc_data.topics import topics

from transformers import AutoTokenizer, BertForMaskedLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments
from transformers.trainer_utils import set_seed

NAME = "google/bert_uncased_L-2_H-128_A-2"

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = BertForMaskedLM.from_pretrained(NAME, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
texts = [text[: 80 + 13 * number] for number, text in enumerate(list(topics.values())[:16])]
examples = [tokenizer(text, truncation=True, max_length=64) for text in texts]
collator = DataCollatorForLanguageModeling(tokenizer=tokenizer, mlm_probability=0.3, pad_to_multiple_of=8)
arguments = TrainingArguments("trained", num_train_epochs=2, logging_steps=1, save_strategy="no")
trainer = Trainer(model, arguments, collator, train_dataset=examples, eval_dataset=examples)
trainer.train()
trainer.evaluate()
