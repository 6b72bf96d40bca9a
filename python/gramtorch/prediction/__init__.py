"""What a fine-tune does to every document's loss: predicted, retrained, and the two compared."""
