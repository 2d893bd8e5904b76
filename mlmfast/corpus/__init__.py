"""A pre-training corpus: its token store, its sequences, and which of them are held out."""
