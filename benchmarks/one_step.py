"""How far one Newton step's LOO is from that of literal refits, on real data: python -m benchmarks.one_step"""

import numpy as np
import statsmodels.api as sm
from sklearn import datasets
from sklearn.preprocessing import scale

import jaxloo as jl

BELOW = (0, 4, 8)  # in log λ, under the tuned one


def problems():
    digits, labels = datasets.load_digits(return_X_y=True)
    visits, diabetes = sm.datasets.randhie.load(), datasets.load_diabetes(return_X_y=True)
    yield "breast cancer", "binomial", *datasets.load_breast_cancer(return_X_y=True)
    yield "digits, odd or even", "binomial", digits[:50], labels[:50] % 2
    yield "iris, setosa or not", "binomial", datasets.load_iris().data, datasets.load_iris().target == 0
    yield "wine", "multinomial", *datasets.load_wine(return_X_y=True)
    yield "RAND visits", "poisson", visits.exog[::40], visits.endog[::40]
    yield "diabetes", "gamma", *diabetes
    yield "diabetes", jl.families.huber(30), *diabetes


def main():
    print("| Data | Family | Shape | Tuned |", *(f"log λ − {step} |" for step in BELOW[1:]))
    print("|---" * (3 + len(BELOW)) + "|")
    for name, family, X, y in problems():
        model = jl.ridge(scale(X), y, family=family)
        log_lams = [jl.tune(model).log_lam - step for step in BELOW]
        errors = (jl.loo(model, log_lam) / jl.loo(model, log_lam, exact=True) - 1 for log_lam in log_lams)
        shape = "×".join(map(str, np.shape(X)))
        print(f"| {name} | {getattr(family, 'name', family)} | {shape} |", *(f"{error:+.2%} |" for error in errors))


if __name__ == "__main__":
    main()
