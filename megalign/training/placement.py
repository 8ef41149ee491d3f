"""Where `submit` puts a run and its workers. Training itself reads none of this."""

from megalign.settings import Settings


class Slurm(Settings):
    pass


class Workers(Settings):
    pass
