"""Grams from a backward pass that the user makes."""
