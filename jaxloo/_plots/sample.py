"""A fit beside the rows that it was made on, for one target."""

from typing import NamedTuple

import jax
import numpy as np

from jaxloo._contract.family import Family
from jaxloo._contract.model import Model
from jaxloo._core.types import Numbers
from jaxloo._scores.dispatch import only_target
from jaxloo._scores.fit import Fit
from jaxloo._tuning.result import Tuned


class Sample(NamedTuple):
    fit: Fit
    model: Model  # of the target alone
    columns: tuple[int, ...]  # of the fit's results: the target's, or those of the classes to draw

    @property
    def counted(self) -> np.ndarray:
        return np.asarray(self.model.weights.counted)

    @property
    def w(self) -> np.ndarray:
        return np.asarray(self.model.weights.values, float)[self.counted]

    @property
    def y(self) -> np.ndarray:
        """As `Response` holds it."""
        return np.asarray(self.model.response.y, float)[self.counted, 0]

    @property
    def family(self) -> Family | None:
        return jax.tree.map(lambda a: np.asarray(a)[..., 0], self.model.family)

    @property
    def classes(self) -> list[str]:
        """The names of those to draw, if there are classes."""
        labels = getattr(self.family, "classes", ())
        return [str(labels[column]) for column in self.columns if labels]

    def chosen(self, result: Numbers) -> np.ndarray:
        """One of the fit's results by row, as (rows, `columns`)."""
        return np.asarray(result, float).reshape(len(result), -1)[:, self.columns]

    def own(self, result: Numbers) -> np.ndarray:
        """The same, in the rows that count."""
        return self.chosen(result)[self.counted]


def sample_of(result: Fit | Tuned, target: int | None) -> Sample:
    if not isinstance(result, Fit | Tuned):
        raise TypeError(f"fit must come from jaxloo.fit or jaxloo.tune, but is a {type(result).__name__}.")
    fit, model = (result.fit, result.smoother) if isinstance(result, Tuned) else (result, result.source.model)
    if fit.fitted is None:
        raise TypeError("This plot needs the rows, and a streamed fit keeps none.")
    count, has_classes = fit.fitted[0].size, fit.family is not None and fit.family.has_classes
    if target is not None and not (isinstance(target, int | np.integer) and -count <= target < count):
        what = "classes" if has_classes else "targets"
        raise ValueError(f"target must be a position among the {count} {what}, but is {target!r}.")
    columns = tuple(range(count)) if has_classes and target is None else (int(target or 0) % count,)
    return Sample(fit, model if model.one_target else only_target(model, columns[0]), columns)
