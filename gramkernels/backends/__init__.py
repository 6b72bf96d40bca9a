"""The back ends: what each provides, which one runs, and their code."""
