"""How a run is watched: for speed, and for a stall."""

from megalign.settings import Settings


class Watch(Settings):
    pass
