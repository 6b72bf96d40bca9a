"""Ridge scores of subsets, and how well scores agree with retraining."""
