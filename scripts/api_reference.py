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
    "Additive models": "additive spline tensor thin_plate linear factor AdditiveFit Partial",
    "Estimated leverages and large data": "hutchinson probe_error matrix_free stream stream_loo",
    "Scores": "loo gcv reml fold_cv loo_error hat_diag df loo_residuals loo_predictions log_lam_range",
    "Fits": "fit Fit Summary Interval jackknife_plus influence Influence",
    "Tuning": "path Path one_standard_error tune Tuned History tune_jointly TunedJointly Smoother",
}
MODULES = [jaxloo.families, jaxloo.sklearn, jaxloo.plot]


def signature(item):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values() if p.name != "self"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def markdown(item):
    text, _, example = inspect.cleandoc(item.__doc__).partition(">>>")
    example, _, references = example.partition("References:")
    text += "References:" * bool(references) + references
    text = re.sub(r"^(Returns|References):\n {4}", r"**\1:** ", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", text, flags=re.MULTILINE)
    text = re.sub(
        r"^ {4}", "", text.replace("Args:\n", "").replace("Attributes:\n", "Attributes:\n\n"), flags=re.MULTILINE
    )
    return text.strip() + f"\n\n```pycon\n>>>{example.rstrip()}\n```" * bool(example)


def entry(name, item):
    result = inspect.isclass(item) and (hasattr(item, "replace") or issubclass(item, tuple))
    yield f"### `{name}{'' if result else signature(item)}`\n\n{markdown(item)}"
    for member, value in vars(item).items() if result and name != "Smoother" else ():
        if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
            yield f"**`.{member}{signature(value) if callable(value) else ''}`**: {markdown(value)}"


def page():
    assert sorted(["families", *" ".join(SECTIONS.values()).split()]) == sorted(jaxloo.__all__)
    parts = ["# API reference", "Made from the docstrings by `python scripts/api_reference.py`."]
    groups = [(title, jaxloo, names) for title, names in SECTIONS.items()]
    for title, module, names in groups + [(f"`{m.__name__}`", m, " ".join(m.__all__)) for m in MODULES]:
        parts += [f"## {title}", *(text for name in names.split() for text in entry(name, getattr(module, name)))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
