"""This module keeps the running sums behind each metric. All take rows [positions, features] and sum in float64."""

import math
from dataclasses import dataclass

import numpy as np

MAX_SNR_DB = 300.0
"""Reported for identical outputs: float64 resolves no more, and JSON has no infinity."""


def cosine(dot: float, energy: float, other_energy: float) -> float:
    if energy == 0 or other_energy == 0:
        return float(energy == other_energy)
    return float(np.clip(dot / math.sqrt(energy) / math.sqrt(other_energy), -1, 1))


def decibels(signal: float, noise: float) -> float:
    if noise == 0 or signal == 0:
        return MAX_SNR_DB if noise == 0 else -MAX_SNR_DB
    return float(np.clip(10 * (np.log10(signal) - np.log10(noise)), -MAX_SNR_DB, MAX_SNR_DB))


@dataclass
class ErrorSums:
    dot: float = 0.0
    signal: float = 0.0
    energy: float = 0.0
    noise: float = 0.0
    largest: float = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        expected, actual = (np.asarray(array, np.float64).ravel() for array in (expected, actual))
        error = actual - expected
        # einsum, since BLAS would wake a thread pool that then competes with the runtime's.
        self.dot += float(np.einsum("i,i", expected, actual))
        self.signal += float(np.einsum("i,i", expected, expected))
        self.energy += float(np.einsum("i,i", actual, actual))
        self.noise += float(np.einsum("i,i", error, error))
        self.largest = max(self.largest, float(np.abs(error).max(initial=0)))

    @property
    def cosine(self) -> float:
        return cosine(self.dot, self.signal, self.energy)

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.noise)


@dataclass
class Mean:
    total: float = 0.0
    count: int = 0

    def add(self, values: np.ndarray) -> None:
        self.total += float(values.sum(dtype=np.float64))
        self.count += values.size

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class LogitSums:
    def __init__(self) -> None:
        self.kl, self.top1, self.source_loss, self.loss = Mean(), Mean(), Mean(), Mean()

    def add(self, expected: np.ndarray, actual: np.ndarray, following: np.ndarray | None) -> np.ndarray:
        """Add rows of logits, and return the KL of each."""
        source, quantized = _log_softmax(expected), _log_softmax(actual)
        kl: np.ndarray = np.maximum(np.einsum("ij,ij->i", np.exp(source), source - quantized), 0)
        self.kl.add(kl)
        self.top1.add(source.argmax(1) == quantized.argmax(1))
        if following is not None:
            (rows,) = np.nonzero(following >= 0)
            self.source_loss.add(-source[rows, following[rows]])
            self.loss.add(-quantized[rows, following[rows]])
        return kl


def perplexity(loss: Mean) -> float | None:
    return None if loss.value is None else math.exp(min(loss.value, 700))  # float64 ends near e^709.


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    # A token that is ruled out with -inf keeps a probability of 0, without the NaN of inf - inf.
    shifted = np.maximum(logits, -1e300)
    shifted -= shifted.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted
