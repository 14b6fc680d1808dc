"""The rows' data. Each maker takes a random generator, and returns the arguments of a row's two sides."""

import jax
import numpy as np
from scipy.interpolate import BSpline

from benchmarks.row import scaled


def linear(n, p, targets=(), batch=(), correlation=0.0, decades=0):
    n, batch = (n, (scaled(batch[0]),)) if batch else (scaled(n), batch)

    def data(random):
        X = random.normal(size=(*batch, n, p))
        for j in range(1, p if correlation else 0):
            X[..., j] = correlation * X[..., j - 1] + np.sqrt(1 - correlation**2) * X[..., j]
        y = X @ random.normal(size=(p, *targets)) / np.sqrt(p) + random.normal(size=(*batch, n, *targets))
        X *= 10 ** random.uniform(-decades / 2, decades / 2, p)
        return X, y

    return data


def decaying(n, p):
    """Singular values that fall like 1/k, as those of real features often do."""

    def data(random):
        rank = min(scaled(n), p)
        X = (random.normal(size=(scaled(n), rank)) / np.arange(1, rank + 1)) @ random.normal(size=(rank, p))
        return X, X @ random.normal(size=p) / np.sqrt(p) + random.normal(size=len(X))

    return data


def grid(points):
    return np.linspace(np.log(1e-1), np.log(1e5), points)


def smooth_effects(random, n, terms, noise=1):
    n = scaled(n)
    x = random.uniform(size=(n, terms))
    effects = np.sin(2 * np.pi * x * random.uniform(0.3, 2.5, terms)) * random.uniform(0, 1, terms)
    effects[:, 3::4] = 0
    return x, effects.sum(axis=1) + noise * random.normal(size=n)


def p_splines(n, terms, k):
    """A model matrix of P-splines with k columns each, constrained to sum to zero."""

    def data(random):
        x, y = smooth_effects(random, n, terms)
        knots, differences = (np.arange(k + 5) - 3) / (k - 2), np.diff(np.eye(k + 1), 2, axis=0)
        X, blocks = np.empty((len(y), terms * k)), []
        for j, column in enumerate(x.T):
            basis = BSpline.design_matrix(column, knots, 3).toarray()
            constraint = np.linalg.qr(basis.mean(axis=0)[:, None], mode="complete")[0][:, 1:]
            X[:, j * k : (j + 1) * k] = basis @ constraint
            blocks.append((differences @ constraint).T @ (differences @ constraint))
        return X, y, np.array(blocks)

    return data


def grouped(random):
    X = random.normal(size=(9000, 600))
    coef = random.normal(size=600) * np.repeat(np.geomspace(0.2, 0.002, 12), 50)
    y = X @ coef + random.normal(size=9000)
    return X[:3000], y[:3000], np.repeat(np.arange(12), 50), X[3000:], y[3000:]


def additive_rows(n, terms):
    return lambda random: smooth_effects(random, n, terms)


def rbf_rows(random):
    X = random.normal(size=(3000, 5))
    return X, np.sin(X[:, 0]) * X[:, 1] + 0.5 * random.normal(size=3000)


def noisy_sine(n, regular=False):
    n = scaled(n)

    def data(random):
        x = np.linspace(0, 1, n) if regular else random.uniform(size=n)
        return x, np.sin(12 * x) + random.normal(size=n)

    return data


def hidden_layer(n, p):
    def data(random):
        inputs = random.normal(size=(n, 16))
        H = np.tanh(inputs @ random.normal(size=(16, p)) / 4)
        return jax.device_put((np.float32(H), np.float32(np.sin(inputs[:, 0]) + 0.1 * random.normal(size=n))))

    return data


MEDIUM = linear(20_000, 200)


def labelled(n, p, classes=2, new=20_000):
    """Singular values that fall like 1/√k, and labels that a logistic model gives. Then new rows and theirs."""

    def data(random):
        rows, rank = scaled(n), min(p, 2 * scaled(n))
        X = (random.normal(size=(rows + new, rank)) / np.sqrt(np.arange(1, rank + 1))) @ random.normal(size=(rank, p))
        X /= X.std()
        link = X @ random.normal(size=(p, classes)) * 1.5 / np.sqrt(p)
        y = np.argmax(link + random.gumbel(size=link.shape), axis=1)
        return X[:rows], y[:rows], X[rows:], y[rows:]

    return data


def additive_outcomes(n, terms, family, levels=0):
    """Columns and y, then as many new rows and theirs. With `levels`, the last column is a factor."""

    def data(random):
        x, link = smooth_effects(random, 2 * n, terms, noise=0)
        link = link / 2 if family == "poisson" else link
        if levels:
            x = np.column_stack([x, codes := random.integers(levels, size=len(x))])
            link = link + 0.5 * random.normal(size=levels)[codes]
        draws = {
            "gaussian": lambda: link + random.normal(size=len(x)),
            "binomial": lambda: 1.0 * (link + random.logistic(size=len(x)) > 0),
            "poisson": lambda: 1.0 * random.poisson(np.exp(link)),
        }
        (x, x_new), (y, y_new) = np.split(x, 2), np.split(draws[family](), 2)
        return x, y, x_new, y_new

    return data
