"""Folders that make a job resumable, and the gradients that wait in them."""
