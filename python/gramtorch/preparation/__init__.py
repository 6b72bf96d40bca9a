"""The prepared model: its patches, its self-check, its retries and its identity."""
