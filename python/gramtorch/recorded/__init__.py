"""What a training run recorded about itself: its settings, its model and its way with rows."""
