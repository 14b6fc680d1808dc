"""A λ for each of many targets, by leaving out runs. The answers are errors on new data, which are not timed."""

import numpy as np

import jaxloo as jl
from benchmarks.row import Row, as_good, scaled, then

BANDS = (100, 300, 600, 1000)  # the features behind each kernel
NEW_ROWS = 200


def responses(widths, n, runs, targets):
    """Groups of features, targets that each weigh the groups in their own way, and the runs. New rows come last."""

    def data(random):
        rows, count = n + NEW_ROWS, scaled(targets)
        groups = [random.normal(size=(rows, p)) / np.arange(1, p + 1) ** 0.5 for p in widths]
        groups = [X / np.sqrt((X**2).sum(axis=1).mean()) for X in groups]
        shares = random.dirichlet(np.full(len(widths), 0.5), count).T * random.uniform(0, 1, count)
        Y = random.normal(size=(rows, count))
        for X, share in zip(groups, shares, strict=True):
            Y += X @ random.normal(size=(X.shape[1], count)) * np.sqrt(share)
        return groups, Y[:n], np.arange(n) * runs // n, Y[n:]

    return data


def kernels(n, runs, targets):
    def data(random):
        groups, Y, labels, Y_new = responses(BANDS, n, runs, targets)(random)
        K = np.array([X @ X[:n].T for X in groups])
        return K[:, :n].copy(), Y, labels, K[:, n:].copy(), Y_new

    return data


def features(n, p, runs, targets):
    def data(random):
        (X,), Y, labels, Y_new = responses([p], n, runs, targets)(random)
        return X[:n], Y, labels, X[n:], Y_new

    return data


def unexplained(new, Y_new):
    """The targets' mean of 1 − R²."""
    return lambda model: np.mean(np.mean((np.asarray(model.predict(new)) - Y_new) ** 2, axis=0) / Y_new.var(axis=0))


def by_runs(build):
    def ours(X, Y, runs, *new):
        return then(lambda: jl.tune(build(X, Y), jl.fold_cv, folds=runs, per_target=True).fit, unexplained(*new))

    return ours


def splits(runs):
    return [(np.flatnonzero(runs != run), np.flatnonzero(runs == run)) for run in np.unique(runs)]


def multiple_kernel_ridge_cv(K, Y, runs, *new):
    from himalaya.kernel_ridge import MultipleKernelRidgeCV

    options = {"n_iter": 20, "alphas": np.geomspace(1e-2, 1e4, 20), "progress_bar": False}
    model = MultipleKernelRidgeCV("precomputed", solver_params=options, cv=splits(runs), random_state=0)
    return then(lambda: model.fit(K, Y), unexplained(*new))


def ridge_cv(X, Y, runs, *new):
    from himalaya.ridge import RidgeCV

    model = RidgeCV(np.geomspace(1e-2, 1e4, 20), fit_intercept=True, cv=splits(runs))
    return then(lambda: model.fit(X, Y), unexplained(*new))


ROWS = {
    "voxels": Row(
        "4 kernels, 800 rows in 8 runs, a λ for each kernel and each of 500 targets",
        kernels(800, 8, 500),
        by_runs(jl.kernel_ridge),
        multiple_kernel_ridge_cv,
        as_good,
    ),
    "voxels-many": Row(
        "the same, 20,000 targets", kernels(800, 8, 20_000), by_runs(jl.kernel_ridge), wording="1 − R² {:.4f}"
    ),
    "runs": Row(
        "a λ for each of 2,000 targets, 300×600 in 6 runs",
        features(300, 600, 6, 2000),
        by_runs(jl.ridge),
        ridge_cv,
        as_good,
    ),
}
