"""Which ModelOpt format a model is trained for, or exported in."""

from megalign.settings import Settings


class Quantize(Settings):
    pass
