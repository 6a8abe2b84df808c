"""The checks of embeddings and rerank, where each input gets a value: a vector, or a score.

A value holds no canary that could be read, so it is compared with other values. `batches` compares
an input in a batch with the same input alone, and `long_inputs` compares inputs that differ in one
end. `inputs` builds their calls, and `values` reads and compares the replies.
"""
