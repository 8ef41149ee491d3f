"""The Engine: packing, the log-prob head, schedules and the optimizer."""
