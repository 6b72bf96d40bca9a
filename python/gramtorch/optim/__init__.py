"""The Riemannion optimizer and its initialisation."""
