"""From batches of documents to their gradients, by one forward and one backward pass."""
