"""The checks of embeddings and rerank, where each input gets a value: a vector, or a score."""
