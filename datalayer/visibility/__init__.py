"""Radio visibilities: a differentiable model, its staged feed, and Measurement Sets."""

from datalayer.visibility.feed import visibility_feed
from datalayer.visibility.measurement_set import MeasurementSet
from datalayer.visibility.model import ARRAYS, chi_squared, predict

__all__ = ["ARRAYS", "MeasurementSet", "chi_squared", "predict", "visibility_feed"]
