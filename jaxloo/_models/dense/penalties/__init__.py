"""Quadratic penalties: read as the user gives them, then analysed once for every λ."""

from jaxloo._models.dense.penalties.analysis import Owners, Penalties, analyse, owners_of
from jaxloo._models.dense.penalties.reading import Blocks, Penalty, read_penalties, supports_of

__all__ = ["Blocks", "Owners", "Penalties", "Penalty", "analyse", "owners_of", "read_penalties", "supports_of"]
