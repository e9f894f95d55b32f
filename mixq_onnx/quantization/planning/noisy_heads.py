"""This module gives a head more precision where the usual would blur its logits.

Logits matter by their absolute error, and 8 bits err by a share of the operands' sizes. In some models the head's input
and weights are huge, and mostly add one constant to all logits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mixq_onnx.ops.activations import INT8_ROWS
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.statistics import ColumnStats, Statistics
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.columns import most_columns, shares
from mixq_onnx.quantization.planning.groups import finite_parts

_MOST_NOISE = 0.07  # Most heads have 0.01 to 0.025.
_PEAK_OVER_USUAL = 3.3  # in a rotated token
_USUAL_OUTLIERS = 32


def refine_noisy_heads(
    heads: Sequence[Layer], choices: Mapping[str, Choice], statistics: Statistics
) -> tuple[dict[str, Choice], list[str]]:
    """Return the choices, in which each noisy head has float activations and all the columns it may have, and notes."""
    refined, notes = dict(choices), []
    for head in heads:
        if head.key in statistics and (noise := logit_noise(head, statistics[head.key])) > _MOST_NOISE:
            choice = choices[head.key].weight_only()
            count = most_columns((head,), choice)
            refined[head.key] = replace(choice, outliers=count)
            notes.append(
                f"The head '{head.key}' has {count} outlier columns and float activations, since 8 bits "
                f"would move its logits by about {noise:.2g}. That is slower where many tokens get logits at once."
            )
    return refined, notes


def logit_noise(head: Layer, stats: ColumnStats) -> float:
    """Return the usual error that rounding the activations gives a logit, with the best gains and the usual columns."""
    weights = np.square(next(finite_parts(head)), dtype=np.float64).mean(0)
    effects = np.sort(np.sqrt(stats.energy * shares(stats.share) * weights))[:-_USUAL_OUTLIERS]
    return float(effects.sum() / np.sqrt(12 * head.k) * _PEAK_OVER_USUAL / INT8_ROWS.limit)
