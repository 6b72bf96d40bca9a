"""The Riemannion step: Muon on the manifold of rank-r matrices, for many layers at once."""
