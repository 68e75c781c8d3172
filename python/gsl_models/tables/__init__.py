"""From a user's table to predictions, a graph and a saved model."""

from .fitting import fit_table
from .outputs import write_outputs
from .result import Predictions, TableResult

__all__ = ["Predictions", "TableResult", "fit_table", "write_outputs"]
