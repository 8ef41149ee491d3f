"""Reward, critic and policy workers, each a set of ranks behind a Triton server."""
