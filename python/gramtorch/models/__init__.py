"""What a user's model is made of, and temporary changes to it."""
