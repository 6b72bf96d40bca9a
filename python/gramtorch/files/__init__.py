"""Digests, versioned tensor files, and the folders that make a job resumable."""
