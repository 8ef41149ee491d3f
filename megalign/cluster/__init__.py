"""From a run's settings to a SLURM job."""
