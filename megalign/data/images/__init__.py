"""Images: their identity, their decoding, and the tokens that stand for them."""
