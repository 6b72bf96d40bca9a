"""Documents, their batches, and the texts that they are made from."""
