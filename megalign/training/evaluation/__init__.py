"""Score the held-out sets, during training and for `megalign eval`."""
