"""Generate answers with the current weights, and score them."""
