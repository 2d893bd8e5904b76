"""`mlmfast serve`: models behind HTTP, in the forms of OpenAI and of text-embeddings-inference."""
