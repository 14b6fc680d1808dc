"""Classification, counts and random effects. The answers are errors on new data, which are not timed."""

import numpy as np

import jaxloo as jl
from benchmarks.data import additive_outcomes, labelled
from benchmarks.row import Row, as_good, then


def log_loss(probabilities, y):
    probabilities = np.asarray(probabilities)
    probabilities = np.column_stack([1 - probabilities, probabilities]) if probabilities.ndim == 1 else probabilities
    return -np.mean(np.log(probabilities[np.arange(len(y)), y]))


def tune_classifier(family):
    def ours(X, y, X_new, y_new):
        return then(lambda: jl.tune(jl.ridge(X, y, family=family)).fit, lambda fit: log_loss(fit.predict(X_new), y_new))

    return ours


def logistic_regression_cv(X, y, X_new, y_new):
    from sklearn.linear_model import LogisticRegressionCV

    model = LogisticRegressionCV(scoring="neg_log_loss", l1_ratios=(0,), use_legacy_attributes=False)
    return then(lambda: model.fit(X, y), lambda fit: log_loss(fit.predict_proba(X_new), y_new))


def squared_error(x_new, y_new):
    return lambda predict: np.mean((np.asarray(predict(x_new)) - y_new) ** 2)


def additive_row(work, n, splines, family, levels=0):
    def ours(x, y, *new):
        terms = [jl.spline(j) for j in range(splines)] + [jl.factor(splines, random=True)] * bool(levels)
        return then(lambda: jl.tune(jl.additive(x, y, terms, family=family), jl.reml).fit.predict, squared_error(*new))

    def peer(x, y, *new):
        import gamrs

        terms = [gamrs.CrTerm(j, k=10) for j in range(splines)] + [gamrs.ReTerm(splines)] * bool(levels)
        model = gamrs.Gam(terms=terms, family=family, method="fREML")
        return then(lambda: model.fit(x, y).predict, squared_error(*new))

    return Row(work, additive_outcomes(n, splines, family, levels), ours, peer, as_good)


def classifier_row(work, family, *shape, **more):
    return Row(work, labelled(*shape, **more), tune_classifier(family), logistic_regression_cv, as_good)


ROWS = {
    "logistic": classifier_row("tuned, 20,000×500, singular values like 1/√k", "binomial", 20_000, 500),
    "logistic-wide": classifier_row("the same, 1,000×5,000", "binomial", 1000, 5000, new=4000),
    "multinomial": classifier_row("the same, 10,000×100, 10 classes", "multinomial", 10_000, 100, 10),
    "additive": additive_row("REML optimum from raw columns, 50,000 rows, 20 splines of 10", 50_000, 20, "gaussian"),
    "additive-binomial": additive_row("the same, binomial, 10 splines of 10", 50_000, 10, "binomial"),
    "random": additive_row("20,000 rows, 4 splines and a random effect of 1,000 levels", 20_000, 4, "gaussian", 1000),
    "random-poisson": additive_row("the same, Poisson", 20_000, 4, "poisson", 1000),
}
