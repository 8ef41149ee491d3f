"""Generating answers with the current weights, and scoring them."""
