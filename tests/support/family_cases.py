"""One row for each kind of model with a family, and its definition in plain NumPy, which shares no code with jaxloo."""

from collections.abc import Callable
from typing import NamedTuple

import cases
import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag, null_space
from scipy.special import expit, softmax, xlogy

import jaxloo as jl

N, W = cases.N, cases.W
random = np.random.default_rng(5)
SIGNAL = 0.6 * cases.TALL[:, 0] - 0.4 * cases.TALL[:, 1]
OFFSET = random.uniform(-0.5, 0.5, N)


class Likelihood(NamedTuple):
    family: object
    y: np.ndarray
    deviance: Callable  # of y (n,) and η, (n,) or (n, classes)
    mean: Callable

    def slopes(self, y, eta):
        """By a complex step, and differences of that."""

        def gradient(eta):
            steps = 1e-30j * np.eye(eta.shape[1])
            return np.column_stack([self.deviance(y, np.squeeze(eta + step)).imag for step in steps]) / 2e-30

        h, g = 1e-3, gradient(eta)
        stencil = zip((-2, -1, 1, 2), (1, -8, 8, -1), strict=True)
        c = sum(a * np.stack([gradient(eta + k * h * e) for e in np.eye(eta.shape[1])], 1) for k, a in stencil)
        return g, c / (12 * h)


def binomial(y, eta):
    return 2 * (np.log(1 + np.exp(eta)) - y * eta + xlogy(y, y) + xlogy(1 - y, 1 - y))


def poisson(y, eta):
    return 2 * (xlogy(y, y) - y * eta - y + np.exp(eta))


def negative_binomial(y, eta, theta=1.7):
    return 2 * (xlogy(y, y) - y * eta - (y + theta) * np.log((y + theta) / (np.exp(eta) + theta)))


def tweedie(y, eta, p=1.4):
    return 2 * (
        y ** (2 - p) / (1 - p) / (2 - p) - y * np.exp((1 - p) * eta) / (1 - p) + np.exp((2 - p) * eta) / (2 - p)
    )


def huber(y, eta, delta=0.9):
    e = (y - eta) * np.sign((y - eta).real)
    return np.where(e.real < delta, e**2, delta * (2 * e - delta))


def multinomial(y, eta):
    return 2 * (np.log(np.exp(eta).sum(axis=1)) - eta[np.arange(len(y)), y])


COUNTS = 1.0 * random.poisson(np.exp(1 + SIGNAL))
LIKELIHOODS = {
    "binomial": Likelihood("binomial", 1.0 * (SIGNAL + random.logistic(size=N) > 0), binomial, expit),
    "proportions": Likelihood("binomial", random.binomial(5, expit(SIGNAL)) / 5, binomial, expit),
    "poisson": Likelihood("poisson", COUNTS, poisson, np.exp),
    "gamma": Likelihood(
        "gamma",
        random.gamma(3, np.exp(SIGNAL)),
        lambda y, eta: 2 * (y * np.exp(-eta) - 1 - np.log(y) + eta),
        np.exp,
    ),
    "negative-binomial": Likelihood(jl.families.negative_binomial(1.7), COUNTS, negative_binomial, np.exp),
    "tweedie": Likelihood(jl.families.tweedie(1.4), random.gamma(np.maximum(COUNTS - 1, 0)), tweedie, np.exp),
    "huber": Likelihood(jl.families.huber(0.9), SIGNAL + 0.5 * random.standard_t(2, N), huber, lambda eta: eta),
    "custom": Likelihood(
        jl.families.custom(lambda y, eta: 2 * jnp.log(jnp.cosh(y - eta)), jnp.sinh),
        SIGNAL + random.normal(size=N),
        lambda y, eta: 2 * np.log(np.cosh(y - eta)),
        np.sinh,
    ),
    "multinomial": Likelihood(
        jl.families.multinomial(range(3)),
        np.argmax(np.outer(SIGNAL, [-1, 0, 1]) + random.gumbel(size=(N, 3)), axis=1),
        multinomial,
        lambda eta: softmax(eta, axis=1),
    ),
}


class Fitted(NamedTuple):
    eta: np.ndarray  # (n, m)
    g: np.ndarray  # with the weights
    c: np.ndarray
    design: np.ndarray  # (n, m, coefficients)
    hessian: np.ndarray
    penalty: np.ndarray
    beta: np.ndarray


class Case(NamedTuple):
    likelihood: Likelihood
    inputs: dict
    build: Callable  # (y, **keywords, **inputs) -> model
    definition: Callable  # (lam, **inputs) -> the design with any intercept, and the penalty
    log_lam: object
    offset: np.ndarray | None = None
    rows: Callable = lambda X, **_: X

    def model(self, y=None, w=W, offset=None, **changed):
        y, offset = self.likelihood.y if y is None else y, self.offset if offset is None else offset
        return self.build(y, weights=w, family=self.likelihood.family, offset=offset, **{**self.inputs, **changed})

    def fit(self, w=W, log_lam=None, start=None, steps=60):
        """Newton's method, damped unless it has a `start`."""
        X, S = self.definition(np.exp(self.log_lam if log_lam is None else log_lam), **self.inputs)
        y, m = self.likelihood.y, 3 if self.likelihood.deviance is multinomial else 1
        design, S = np.einsum("ab,ij->iabj", np.eye(m), X).reshape(N, m, -1), np.kron(np.eye(m), S)
        offset = 0 if self.offset is None else self.offset.reshape(N, m)
        beta = np.zeros(len(S)) if start is None else start
        for step in range(steps + 1):
            eta = design @ beta + offset
            g, c = self.likelihood.slopes(y, eta)
            g, c = w[:, None] * g, w[:, None, None] * c
            hessian = np.einsum("iaj,iab,ibk->jk", design, c, design, optimize=True) + S
            change = np.linalg.pinv(hessian, 1e-11, hermitian=True) @ (np.einsum("iaj,ia->j", design, g) + S @ beta)
            if step == steps or (size := np.abs(design @ change).max()) < 1e-13:
                break
            beta = beta - change / (max(1, 2 * size) if start is None else 1)
        return Fitted(eta, g, c, design, hessian, S, beta)

    def deviance(self, eta):
        return np.average(self.likelihood.deviance(self.likelihood.y, np.squeeze(eta)), weights=W)

    def left_out(self, dropped, steps):
        """Each row's η after so many steps towards the fit without the rows `dropped(row)`."""
        start = self.fit().beta
        return np.array(
            [self.fit(W * ~dropped(i), start=start if steps == 1 else None, steps=steps).eta[i] for i in range(N)]
        )

    def laplace(self, log_lam):
        """The penalised deviance, the log of the determinants' ratio, and the unpenalised dimension."""
        fit = self.fit(log_lam=log_lam)
        spectra = [np.linalg.eigvalsh(matrix) for matrix in (fit.hessian, fit.penalty)]
        hessian, penalty = (values[values > 1e-9 * values.max()] for values in spectra)
        deviance = self.deviance(fit.eta) * W.sum() + fit.beta @ fit.penalty @ fit.beta
        return deviance, np.log(hessian).sum() - np.log(penalty).sum(), len(hessian) - len(penalty)


def with_intercept(X, S):
    return np.column_stack([np.ones(len(X)), X]), block_diag(0, S)


def ridge(likelihood, X, log_lam, groups=None, intercept=True, **more):
    def definition(lam, X):
        S = np.diag(np.full(X.shape[1], lam) if groups is None else lam[np.asarray(groups, int)])
        return with_intercept(X, S) if intercept else (X, S)

    def build(y, X, **keywords):
        return jl.ridge(X, y, groups=groups, intercept=intercept, **keywords)

    return Case(LIKELIHOODS[likelihood], {"X": X}, build, definition, log_lam, **more)


def overlapping(likelihood, **more):
    return Case(
        LIKELIHOODS[likelihood],
        {"X": cases.TALL, "root": cases.D},
        lambda y, X, root, **keywords: jl.penalized(
            X, y, [cases.gram(root), jl.Penalty(np.eye(1), columns=[4])], **keywords
        ),
        lambda lam, X, root: with_intercept(X, lam[0] * root.T @ root + lam[1] * np.diag(np.arange(6) == 4)),
        np.array([1.0, 0.0]),
        **more,
    )


def kernels(likelihood, make, log_lam, intercept, **more):
    def definition(lam, X):
        values, vectors = np.linalg.eigh(np.tensordot(1 / np.atleast_1d(lam), np.reshape(make(X), (-1, N, N)), 1))
        root = vectors * np.sqrt(np.maximum(values, 0))
        return with_intercept(root, np.eye(N)) if intercept else (root, np.eye(N))

    def build(y, X, **keywords):
        return jl.kernel_ridge(make(X), y, intercept=intercept, **keywords)

    return Case(LIKELIHOODS[likelihood], {"X": cases.TALL[:, :2]}, build, definition, log_lam, rows=make, **more)


def additive(likelihood, **more):
    def definition(lam, X):
        design, (root,) = cases.additive_design(lam, X)
        # The splines' constants would only repeat the intercept.
        basis = block_diag(*[null_space(np.ones((1, 6)))] * 2, 1)
        return with_intercept(design @ basis, basis.T @ root.T @ root @ basis)

    def build(y, X, **keywords):
        return jl.additive(X, y, [jl.spline(0, k=6), jl.spline(1, k=6), jl.linear(2)], **keywords)

    return Case(LIKELIHOODS[likelihood], {"X": cases.INSIDE}, build, definition, np.array([0.0, -1.0]), **more)


CASES = {
    "binomial": ridge("binomial", cases.TALL, 0.5),
    "binomial-wide": ridge("binomial", cases.WIDE, 1.0, offset=OFFSET),
    "proportions-additive": additive("proportions"),
    "poisson-overlapping": overlapping("poisson", offset=OFFSET),
    "poisson-kernel": kernels("poisson", lambda X: jl.matern(X, nu=1.5), -1.0, intercept=False),
    "gamma-groups": ridge("gamma", cases.TALL, np.array([0.5, 2.0]), np.arange(6) % 2),
    "negative-binomial-groups-wide": ridge(
        "negative-binomial", cases.WIDE, np.array([1.0, 2.5]), np.arange(31) % 5 > 0
    ),
    "tweedie-kernels": kernels("tweedie", cases.two_kernels, np.array([-1.0, 1.0]), intercept=True),
    "huber": ridge("huber", cases.TALL[:, [0, 1, 2, 3, 0]], 0.0),
    "custom": ridge("custom", cases.TALL, 0.0, intercept=False, offset=OFFSET),
    "multinomial": ridge("multinomial", cases.TALL[:, :4], 0.0, offset=np.outer(OFFSET, [1, 2, -1])),
}
