"""Files to records to tokens, and the order in which they are trained on."""
