"""A model of the user's own that is not a linear smoother. The manual's smoother is a row of the conformance suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from oracles import close

import jaxloo as jl
from jaxloo import extend

y = np.random.default_rng(0).normal(size=40) + np.repeat([0, 5], [34, 6])


class Positions(extend.Predictor):
    def read(self, new):
        return np.asarray(new)

    def predict(self, parameters, new):
        return parameters[new]


class Shrunk(extend.Solution):
    """y³/(y² + λ), which leaves large values nearly alone."""

    lam: jax.Array

    def residuals(self):
        return self.response.y * self.lam / (self.response.y**2 + self.lam)

    def df(self):
        squared = self.response.y**2
        return jnp.sum(squared * (squared + 3 * self.lam) / (squared + self.lam) ** 2)

    def parameters(self):
        return self.fitted()


class Shrinker(extend.Model):
    def at(self, log_lam):
        return Shrunk(weights=self.weights, response=self.response, lam=jnp.exp(log_lam[0]))

    def log_lam_range(self):
        return jnp.array([-10.0]), jnp.array([10.0])

    def predictor(self):
        return Positions()


def shrinker(y):
    return Shrinker(**vars(extend.observe(extend.read_response(y, None))), penalty_shape=())


def stein(model, log_lam):
    fit = jl.fit(model, log_lam)
    return jnp.sum(fit.residuals**2) + 2 * fit.df


def test_a_model_is_tuned_by_its_own_criterion():
    def shrunk(y, log_lam):
        return y**3 / (y**2 + np.exp(log_lam))

    def literal(log_lam):
        return np.sum((y - shrunk(y, log_lam)) ** 2) + 2 * np.sum(shrunk(y + 1e-20j, log_lam).imag) / 1e-20

    want = scipy.optimize.minimize_scalar(literal, bounds=(-2, 5), options={"xatol": 1e-9}).x
    best = jl.tune(shrinker(y), stein)
    close(best.log_lam, want, 1e-6)
    close(best.predict([0, 39]), shrunk(y, want)[[0, 39]], 1e-6)
    close(jl.path(shrinker(y), [0.0, 1.0], stein).scores, [literal(0.0), literal(1.0)])
    assert "converged in" in repr(best)


@pytest.mark.parametrize("call", [jl.tune, lambda m: jl.loo(m, 0.0), lambda m: jl.influence(m, 0.0)])
def test_the_built_in_scores_need_a_hat_matrix(call):
    with pytest.raises(TypeError, match="needs a linear smoother"):
        call(shrinker(y))


def test_a_missing_method_is_named():
    class Unfinished(extend.Smoother):
        def predictor(self):
            return Positions()

    with pytest.raises(TypeError, match="abstract.*at.*log_lam_range"):
        Unfinished(**vars(shrinker(y)))
