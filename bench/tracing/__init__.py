"""The tasks, the fine-tunes and the other methods of the tracing studies."""
