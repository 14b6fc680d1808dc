"""Whether the model suits the rows, and which of them move it."""

import jax
import numpy as np
import scipy.stats
from matplotlib.axes import Axes
from scipy.special import ndtri

from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import ArrayLike
from jaxloo._inputs import check_count
from jaxloo._inputs.axis import read_covariate
from jaxloo._models.additive.table import key
from jaxloo._models.series.separate import SeparateSeries
from jaxloo._plots.canvas import BAND, CURVE_POINTS, GUIDE, axes, cloud, drawable, finish
from jaxloo._plots.labels import label_point
from jaxloo._plots.residuals import deviances, standardised
from jaxloo._plots.sample import Sample, sample_of
from jaxloo._scores import criteria
from jaxloo._scores.additive_fit import AdditiveFit
from jaxloo._scores.built_in import takes_tuned
from jaxloo._scores.fit import Fit
from jaxloo._tuning.result import Tuned

_MOST_BINS, _LEAST_IN_BIN = 20, 30  # for the residuals' running mean
_ENVELOPE = 0.025, 0.975


def residuals(
    fit: Fit | Tuned, against: ArrayLike = None, *, target: int | None = None, seed: int = 0, ax: Axes | None = None
) -> Axes:
    """Residuals against η or a covariate, with their running mean. A right model leaves an even band about zero.

    A family with a distribution function F has quantile residuals, Φ⁻¹(F(y)), drawn at random within each step of F.
    Counts that are not whole have deviance residuals. Gaussian and Huber fits have √w·e over its root mean square, and
    a custom family has the same of −∂d/∂η.

    Args:
        fit: a fit, or a result of `tune`.
        against: a value for each row, or the name of a numeric column that an additive model uses.
        target: which column of y, if it has several. The default is the first.
        seed: for the quantile residuals.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> counts = jl.fit(jl.ridge([[0], [1], [2], [4]], [1, 0, 3, 4], family="poisson"), 0.0)
    >>> residuals(counts, ax=Figure().subplots()).get_ylabel()
    'quantile residual'
    """
    sample = sample_of(fit, target)
    name, x = _abscissae(sample, against)
    errors = standardised(sample, seed)
    ax = axes(ax, name, errors.name)
    ax.axhline(0, **GUIDE)
    cloud(ax, x := drawable(x), errors.values)
    x = np.asarray(ax.convert_xunits(x), float)
    # Tied rows share a bin, or their order in the data would show as a trend.
    edges = np.quantile(x, np.linspace(0, 1, min(_MOST_BINS, len(x) // _LEAST_IN_BIN) + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    ax.plot(*(np.bincount(bins, a) / np.bincount(bins) for a in (x, errors.values)), color="C3")
    return finish(ax)


def _abscissae(sample: Sample, against: ArrayLike) -> tuple[str, np.ndarray]:
    fit, counted = sample.fit, sample.counted
    if against is None and sample.classes:
        return "probability of the likeliest class", np.asarray(fit.fitted).max(axis=1)[counted]
    if against is None:
        return "fitted value" if fit.family is None else "linear predictor", sample.own(fit.link)[:, 0]
    if isinstance(against, str):
        if not isinstance(fit, AdditiveFit) or key(against) not in (table := fit.predictor.table).axes:
            raise ValueError(f"No term of the model reads {against!r} as a number; pass its values as against.")
        return against, table.axes[key(against)].values_at(np.asarray(table.rows.numbers[key(against)], float)[counted])
    return values_by_row("against", against, sample)


def values_by_row(name: str, values: ArrayLike, sample: Sample) -> tuple[str, np.ndarray]:
    """The label and the counted rows of a user's variable."""
    if np.shape(values)[:1] != sample.counted.shape:
        raise ValueError(
            f"{name} must have a value for each of the {len(sample.counted)} rows, but has {np.shape(values)}."
        )
    x = read_covariate(name, values, sample.counted.astype(float), refuse_sentinels=False)
    return str(getattr(values, "name", None) or "x"), x.axis.values_at(np.asarray(x.distances, float)[sample.counted])


def normal_scores(count: int) -> np.ndarray:
    return ndtri((np.arange(count) + 0.5) / count)


def spread_ranks(count: int) -> np.ndarray:
    """A few of the ranks, at even steps of their normal scores, so that the tails keep all of theirs."""
    scores = normal_scores(count)
    return np.unique(np.searchsorted(scores, np.linspace(scores[0], scores[-1], CURVE_POINTS)))


def qq(fit: Fit | Tuned, *, target: int | None = None, seed: int = 0, ax: Axes | None = None) -> Axes:
    """The sorted residuals against normal quantiles. The band holds each of n sorted normal draws 95% of the time.

    Args:
        fit, target, seed, ax: as for `residuals`, which says what the residuals are.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> qq(jl.fit(jl.ols([[0], [1], [2], [4]], [1, 0, 3, 4])), ax=Figure().subplots()).get_ylabel()
    'standardised residual'
    """
    errors = standardised(sample_of(fit, target), seed)
    n = len(errors.values)
    ax, scores, ranks = axes(ax, "normal quantile", errors.name), normal_scores(n), spread_ranks(n)
    ends = (ndtri(scipy.stats.beta.ppf(share, ranks + 1, n - ranks)) for share in _ENVELOPE)
    ax.fill_between(scores[ranks], *ends, color="0.4", **BAND)
    ax.plot(scores[[0, -1]], scores[[0, -1]], **GUIDE)
    cloud(ax, scores, np.sort(errors.values), alpha=1)
    return finish(ax)


@takes_tuned
def leverage(smoother: Smoother, log_lam: ArrayLike = None, *, labelled: int = 3, ax: Axes | None = None) -> Axes:
    """Each row's LOO residual r against its leverage h. The rows that move the fit most, by w·h·r², are numbered.

    Under a family r is ±√d(y, η̃), the deviance residual of `loo_predictions`. With classes it has no sign.

    Args:
        smoother, log_lam: as for `jaxloo.hat_diag`. A result of `tune` takes the place of both.
        labelled: how many rows to number, by their position.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> model = jl.ols([[0], [1], [2], [9]], [0, 1, 2, 0])
    >>> [text.get_text() for text in leverage(model, labelled=1, ax=Figure().subplots()).texts]
    ['3']
    """
    labelled = check_count("labelled", labelled, 0)
    h, r = (np.asarray(f(smoother, log_lam)) for f in (criteria.hat_diag, criteria.loo_residuals))
    w, r, name = np.asarray(smoother.weights.values), r.reshape(len(r), -1), "LOO residual"
    if smoother.family is not None:
        family, y = jax.tree.map(np.asarray, (smoother.family, smoother.response.y))
        link = np.asarray(criteria.loo_predictions(smoother, log_lam, "link")).reshape(r.shape)
        r, name = (
            (1 if family.has_classes else np.sign(r)) * np.sqrt(deviances(family, y, link)),
            "LOO deviance residual",
        )
    rows, h = np.flatnonzero(w), np.broadcast_to(h.reshape(len(h), -1), r.shape)
    if isinstance(smoother, SeparateSeries):
        h, w = np.where(h > 0, h, np.nan), np.asarray(smoother.response.summary.own.weights.values)  # each has its gaps
    undefined = np.count_nonzero((np.isnan(r) & (h > 0))[rows].any(axis=1))
    ax = axes(ax, f"leverage ({undefined} at 1, not shown)" if undefined else "leverage", name)
    ax.axhline(0, **GUIDE)
    cloud(ax, h[rows], r[rows])
    pull = np.nan_to_num(w.reshape(len(w), -1) * h * r**2)
    for row in rows[np.argsort(-pull[rows].max(axis=1))[:labelled]]:
        target = pull[row].argmax()
        if np.isfinite(h[row, target] + r[row, target]):
            label_point(ax, str(row), h[row, target], r[row, target])
    return finish(ax)
