"""Tune a curve for each measurement in the diabetes data of Efron, Hastie, Johnstone and Tibshirani (2004)."""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes

import jaxloo as jl
from jaxloo import plot

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
curves = [jl.spline(column, k=8) for column in X.columns.drop("sex")]
smoother = jl.additive(X, y, [*curves, jl.factor("sex")])

print(f"Tuning {len(curves)} penalties on {len(y)} patients.\n")
each = jl.tune(smoother, jl.gcv)
shared = jl.tune(smoother, lambda smoother, log_lam: jl.gcv(smoother, log_lam.mean()), init=0.0)
one_log_lam = np.mean(shared.log_lam)

print(each, "\n")
print(f"{'':24}{'df':>8}{'LOO':>10}{'GCV':>10}")
for name, log_lam in [(f"one λ = {np.exp(one_log_lam):.3g}", one_log_lam), ("a λ for each curve", each.log_lam)]:
    print(f"{name:24}{jl.df(smoother, log_lam):8.2f}{jl.loo(smoother, log_lam):10.1f}{jl.gcv(smoother, log_lam):10.1f}")

figure = plot.terms(each, columns=5, figure=Figure(figsize=(15, 6), layout="constrained"))
figure.suptitle("Disease progression after a year: each measurement's effect, ± 2 standard errors")
target = sys.argv[1] if len(sys.argv) > 1 else "demo.png"
figure.savefig(target)
print(f"\nSaved {target}")
