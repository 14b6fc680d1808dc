"""What a model says about its own cost."""

from typing import NamedTuple

from jaxloo._core.types import Numbers


class Costs(NamedTuple):
    """Rough figures by which searches and batches are sized. They never change a score."""

    step: float  # the arithmetic in one step of a search, which decides how many starts it can afford
    footprint: int  # how many numbers the solution at one λ holds, apart from its residuals
    scan_points: int = 96  # how many values of a single log λ a search can afford to try
    fold_factor: float = 1.0  # how many times as much a step costs if it leaves out folds
    by_differences: bool = False  # whether three values are cheaper than two derivatives in one log λ
    by_products: bool = False  # whether a score is a few products, which are fastest in a CPU's cache
    iterative: bool = False  # whether a solution gains from `Model.near`, and nothing from a batch of λ
    cheap_leverages: bool = True  # whether a printed result can afford to look for high ones
    cheap_products: bool = True  # whether `Hat.fitted_products` is cheap beside H itself
    refits_folds: bool = False  # whether it heeds `Folds.refits`, and so compiles less without them
    positions: Numbers | range | None = None  # each row's place in an order in which adjacent rows are cheaper to drop
