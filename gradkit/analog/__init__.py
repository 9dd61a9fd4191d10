"""The limits of analog hardware as layers: a bounded range, finite precision and noise."""

from gradkit.analog._leakage import NoiseLevel, solve_noise
from gradkit.analog._noise import gaussian_noise, laplace_noise, poisson_noise, uniform_noise
from gradkit.analog._precision import reduce_precision, stochastic_reduce_precision
from gradkit.analog._pseudo import pseudo_parameters
from gradkit.analog._range import clamp, normalize

__all__ = [
    "NoiseLevel",
    "clamp",
    "gaussian_noise",
    "laplace_noise",
    "normalize",
    "poisson_noise",
    "pseudo_parameters",
    "reduce_precision",
    "solve_noise",
    "stochastic_reduce_precision",
    "uniform_noise",
]
