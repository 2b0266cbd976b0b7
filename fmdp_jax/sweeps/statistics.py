"""Means and interquartile means over seeds, with studentised bootstrap intervals."""

from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from fmdp_jax.core.checks import check_range

RESAMPLES = 2000
# With more samples the bootstrap is slow, and adds nothing to Student's t.
MAX_BOOTSTRAP_SAMPLES = 10_000
BATCH_ELEMENTS = 2**21
TRIMS = {"mean": 0.0, "iqm": 0.25}
# With fewer seeds, the truth too often lies outside the range of the sample.
ENOUGH_TO_CLIP = 10


class Interval(NamedTuple):
    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interval(samples: ArrayLike, statistic: str = "mean", confidence: float = 0.95) -> Interval:
    """The `"mean"` or `"iqm"` along the first axis, and its confidence interval.

    Each side is the wider of the bootstrap-t and Student's t. The bounds are NaN where there are
    too few samples, and all three are NaN where a sample is not finite.
    """
    if statistic not in TRIMS:
        raise ValueError(f"unknown statistic {statistic!r}; choose from {', '.join(TRIMS)}")
    check_range("confidence", confidence, 0.5, 0.999)
    samples = np.asarray(samples, np.float64)
    count, trim, tail = len(samples), TRIMS[statistic], (1 - confidence) / 2
    values = np.sort(samples.reshape(count, -1), axis=0)
    values[:, ~np.isfinite(values).all(axis=0)] = np.nan
    # Centring keeps small spreads exact.
    centre = values[count // 2]
    centred = values - centre

    def measure(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The trimmed mean and its standard error (Yuen's), each value taken `counts` times."""
        after = np.cumsum(counts, axis=1) / count
        before = after - counts / count
        kept = after.clip(trim, 1 - trim) - before.clip(trim, 1 - trim)
        edges = ((before <= trim) & (trim < after), (before < 1 - trim) & (1 - trim <= after))
        winsorised = kept + trim * np.add(*edges, dtype=float)
        variance = (winsorised @ centred**2 - (winsorised @ centred) ** 2).clip(min=0)
        error = np.sqrt(variance / max(count - 1, 1))
        return kept @ centred / (1 - 2 * trim), error / (1 - 2 * trim)

    (estimate,), (error,) = measure(np.ones((1, count)))
    random, batch, ratios = np.random.default_rng(0), max(BATCH_ELEMENTS // count, 1), []
    for first in range(0, RESAMPLES if count <= MAX_BOOTSTRAP_SAMPLES else 0, batch):
        draws = random.integers(count, size=(min(batch, RESAMPLES - first), count))
        again, its_error = measure(np.stack([np.bincount(d, minlength=count) for d in draws]))
        # The floor tames resamples that miss a lone outlier and so have no spread.
        ratios.append((again - estimate) / np.maximum(its_error, error / 3 + 1e-300))
    below, above = np.quantile(
        np.concatenate(ratios or [0 * error[None]]), [tail, 1 - tail], axis=0
    )
    student = scipy.special.stdtrit(count * (1 - 2 * trim) - 1, 1 - tail)
    low = centre + estimate - np.maximum(above, student) * error
    high = centre + estimate + np.maximum(-below, student) * error
    if count >= ENOUGH_TO_CLIP:
        low, high = np.maximum(low, values[0]), np.minimum(high, values[-1])
    return Interval(*(x.reshape(samples.shape[1:]) for x in (centre + estimate, low, high)))
