"""The effective ridge of a linear head: its moving averages, and the controller."""
