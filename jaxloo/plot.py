"""Plots. Each draws on the Axes that it is given, or on the current one, and returns it; `terms` fills a figure.

This module needs the `plot` extra.
"""

from jaxloo._plots.checks import leverage, qq, residuals
from jaxloo._plots.curve import curve
from jaxloo._plots.partial import partial, terms
from jaxloo._plots.scores import convergence, path, surface

__all__ = ["terms", "partial", "curve", "residuals", "qq", "leverage", "path", "surface", "convergence"]
