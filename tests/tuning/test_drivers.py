"""The search, driven from Python for an eager call and by XLA under a transformation."""

import pickle
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import close

import jaxloo as jl
from jaxloo._core import compiled

random = np.random.default_rng(3)
X = random.normal(size=(60, 6)) + random.normal(size=(60, 1))
Y = X @ (random.normal(size=(6, 20)) * np.repeat([[1], [0.2]], 3, axis=0)) + random.normal(size=(60, 20))
y, GROUPS = Y[:, 0], [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["one", "several"])
def test_both_drivers_take_the_same_steps(groups):
    def tuned(smoother):
        return jl.tune(smoother, jl.loo, history=True, max_steps=6)

    smoother = jl.ridge(X, y, groups=groups)
    eager, traced = tuned(smoother), jax.jit(tuned)(smoother)
    for name in ("log_lam", "lam", "score", "df", "converged", "steps", "at_bound", "at_floor"):
        ours, theirs = getattr(eager, name), getattr(traced, name)
        assert isinstance(ours, jax.Array) and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        close(np.asarray(ours, float), np.asarray(theirs, float), 1e-7)
    close(eager.history.log_lam[: eager.steps], traced.history.log_lam[: eager.steps], 1e-7)


def test_targets_one_by_one_and_in_chunks(monkeypatch):
    monkeypatch.setattr("jaxloo._tuning.tune.chunk_length", lambda *_: 8)
    few, many = (jl.tune(jl.ridge(X, Y[:, :count]), per_target=True, history=True) for count in (3, 20))
    close(many.log_lam[:3], few.log_lam, 1e-7)
    close(many.score, jl.gcv(many.smoother, many.log_lam))
    close(many.log_lam[-1], jl.tune(jl.ridge(X, Y[:, -1])).log_lam, 1e-7)
    assert many.history.score.shape == (1000, 20) and few.history.log_lam.shape == (1000, 3)


def test_an_interrupt_stops_an_eager_search():
    def endless():
        return jl.tune(jl.ridge(X, y), optimizer=optimizer, init=0.0, max_steps=steps)

    optimizer, steps = optax.sgd(0.0), 2
    endless()
    steps, previous = 2**20, signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2, 1)  # again, should the first land in a finaliser
            endless()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert jl.tune(jl.ridge(X, y)).converged


def test_a_result_fits_once_and_keeps_no_tracer():
    best = jl.tune(jl.ridge(X, y))
    size = len(pickle.dumps(best))
    traced = jax.jit(best.predict)(X)
    assert best.fit is best.fit
    close(best.predict(X), traced)
    assert len(pickle.dumps(best)) == size
    close(best.replace(log_lam=jnp.array(9.0)).predict(X), jl.fit(best.smoother, 9.0).fitted)


def test_old_programs_are_let_go_and_the_users_are_not(monkeypatch, compilations):
    monkeypatch.setattr(compiled, "MOST_EQUATIONS", 350)
    ours, theirs = compiled.jit()(lambda a: a + 1), jax.jit(lambda a: a + 2)
    theirs(np.zeros(1))
    for size in (1, 2, 3, 1, 4):
        ours(np.zeros(size))
    compilations.clear()
    theirs(np.zeros(1)), ours(np.zeros(1)), ours(np.zeros(4))
    assert not compilations
    ours(np.zeros(2))
    assert len(compilations) == 1
