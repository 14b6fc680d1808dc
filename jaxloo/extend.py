"""What it takes to write a smoother, or another model, that every function of jaxloo accepts."""

from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Data, Response, observe
from jaxloo._contract.model import Model, Solution
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Hat, Smoother
from jaxloo._core.tree import static
from jaxloo._inputs import check_finite, fill_incomplete, own, read_points, read_response
from jaxloo._inputs.folds import Folds
from jaxloo._inputs.weights import Weights

__all__ = [
    "Costs",
    "Data",
    "Folds",
    "Hat",
    "Model",
    "Predictor",
    "Response",
    "Smoother",
    "Solution",
    "Weights",
    "check_finite",
    "fill_incomplete",
    "observe",
    "own",
    "read_points",
    "read_response",
    "static",
]
