"""Means and deviations that can be joined over parts, without the loss of summed squares."""

import functools
from collections.abc import Iterable

import numpy as np

from tpuflow.core.manifests import Record
from tpuflow.core.schema import Scale


class Moments(Record):
    count: tuple[float, ...]
    mean: tuple[float, ...]
    spread: tuple[float, ...]  # summed squares of the distance from the mean


def measure(rows: np.ndarray) -> Moments:
    values = rows.reshape(len(rows), -1).astype(np.float64)
    known = np.isfinite(values)
    count = known.sum(0)
    mean = np.where(known, values, 0).sum(0) / np.maximum(count, 1)
    spread = (np.where(known, values - mean, 0) ** 2).sum(0)
    return Moments(count=count.tolist(), mean=mean.tolist(), spread=spread.tolist())


def join(one: Moments, other: Moments) -> Moments:
    count = np.add(one.count, other.count)
    gap, share = np.subtract(other.mean, one.mean), other.count / np.maximum(count, 1)
    spread = np.add(one.spread, other.spread) + gap**2 * one.count * share
    mean = one.mean + gap * share
    return Moments(count=count.tolist(), mean=mean.tolist(), spread=spread.tolist())


def scale(parts: Iterable[Moments]) -> Scale:
    whole = functools.reduce(join, parts)
    deviation = np.sqrt(whole.spread / np.maximum(whole.count, 1))
    constant = deviation <= 1e-9 * np.abs(whole.mean)
    return Scale(mean=whole.mean, deviation=np.where(constant, 1, deviation).tolist())
