"""Write docs/api.md from the docstrings. A test fails if it is out of date."""

import inspect
import re
from pathlib import Path

import jaxloo
import jaxloo.plot
import jaxloo.sklearn

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
SECTIONS = {
    "Smoothers": "ols ridge penalized Penalty kernel_ridge rbf matern smoothing_spline whittaker local_polynomial",
    "Additive models": "additive spline tensor linear factor AdditiveFit Partial",
    "Estimated leverages and large data": "hutchinson probe_error matrix_free stream stream_loo",
    "Scores": "loo gcv reml fold_cv loo_error hat_diag df loo_residuals log_lam_range",
    "Fits": "fit Fit influence Influence",
    "Tuning": "path Path one_standard_error tune Tuned History tune_jointly TunedJointly Smoother",
}
MODULES = {
    jaxloo.sklearn: "RidgeCV RidgeClassifierCV LogisticRegressionCV KernelRidgeCV AdditiveRegressor AdditiveClassifier",
    jaxloo.plot: "path surface convergence leverage partial",
}


def signature(item):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values() if p.name != "self"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def markdown(item):
    text = re.sub(r"^    ([\w, ]+):", r"- `\1`:", inspect.cleandoc(item.__doc__), flags=re.MULTILINE)
    text = re.sub(
        r"^(Args|Attributes):\n", lambda m: "" if m[1] == "Args" else "Attributes:\n\n", text, flags=re.MULTILINE
    )
    return re.sub(r"^(>>>.*)", r"```pycon\n\1\n```", text.replace("\n        ", "\n  "), flags=re.MULTILINE | re.DOTALL)


def entry(name, item):
    result = inspect.isclass(item) and (hasattr(item, "replace") or issubclass(item, tuple))
    yield f"### `{name}{'' if result else signature(item)}`\n\n{markdown(item)}"
    for member, value in vars(item).items() if result and name != "Smoother" else ():
        if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
            yield f"**`.{member}{signature(value) if callable(value) else ''}`**: {markdown(value)}"


def page():
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(jaxloo.__all__)
    parts = ["# API reference", "Made from the docstrings by `python scripts/api_reference.py`."]
    groups = [(title, jaxloo, names) for title, names in SECTIONS.items()]
    for title, module, names in groups + [(f"`{m.__name__}`", m, names) for m, names in MODULES.items()]:
        parts += [f"## {title}", *(text for name in names.split() for text in entry(name, getattr(module, name)))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
