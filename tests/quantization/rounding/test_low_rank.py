"""Normal effort's rounding, on inputs whose columns are correlated."""

import numpy as np
import pytest
from support.graphs import Builder

import mixq_onnx
from mixq_onnx.quantization.calibration.directions import RANK, Sketch
from mixq_onnx.quantization.calibration.statistics import SketchingCollector, unit_rows
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.recipes import Recipe
from mixq_onnx.quantization.rounding.low_rank import LowRankCompensation
from mixq_onnx.support.scratch import Scratch

K, COLUMNS = 333, (5, 70)
RANDOM = np.random.default_rng(0)
MIXING, WEIGHT = (RANDOM.standard_normal((rows, K), np.float32) for rows in (20, 48))


def inputs(rows, seed, noise=1.0):
    random = np.random.default_rng(seed)
    return random.standard_normal((rows, 20), np.float32) @ MIXING + noise * random.standard_normal((rows, K), "f")


def relative_error(choice, seen, unseen):
    """Return the error on unseen rows, as a share of what rounding to the nearest levels gives."""
    collector = SketchingCollector(K, 4096)
    for sample in np.array_split(seen, 7):
        collector.add(sample)
    gain, errors = np.linspace(0.5, 1, K, dtype=np.float32), []
    for rounder in (LowRankCompensation(collector.result(Scratch()), Recipe(choice, COLUMNS, gain)), None):
        options = {"gain": gain, "rounder": rounder, "grid_options": choice.grid_options(K)}
        packed = choice.op.pack(WEIGHT, None, np.array(COLUMNS), np.float32, **options)
        errors.append(np.square(unseen @ (choice.op.float_weight(packed) - WEIGHT).T).sum())
    return errors[0] / errors[1]


CHOICES = Choice("w4a16"), Choice("w4a16", group_size=128), Choice("w8a16", rotate=True), Choice("fp8")


@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_later_columns_make_up_for_most_of_the_error(choice):
    assert relative_error(choice, inputs(1000, 1), inputs(200, 2)) < (0.5 if choice.group_size else 0.3)


@pytest.mark.parametrize("rows", [1, 10, 1000])
@pytest.mark.parametrize("choice", CHOICES[::2], ids=str)
def test_input_unlike_the_samples_loses_little(choice, rows):
    assert relative_error(choice, inputs(rows, 1), RANDOM.standard_normal((200, K))) < 1.6


@pytest.mark.parametrize("count", [0, 3, 100, 1000])
def test_the_directions_give_the_moments_of_an_input_that_has_few(count):
    rows, sketch = unit_rows(inputs(count, 1, noise=0)), Sketch(K)
    for sample in np.array_split(rows, 9):
        sketch.add(sample)
    found = sketch.directions(np.square(rows).sum(0)).astype(np.float32)
    assert found.shape == (K, min(count, 20)) < (K, RANK)
    np.testing.assert_allclose(found @ found.T, rows.T @ rows, atol=2e-5 * count)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16"])
def test_columns_that_calibration_found_quiet_keep_their_weights(scheme):
    b, quiet = Builder(), np.where(np.arange(K) % 3, np.float32(1e-3), np.float32(1))
    b.linear("x", K, 48, out="y")
    source = b.model({"x": [1, "rows", K]}, {"y": [1, "rows", 48]})
    seen, unseen = [{"x": inputs(500, 1)[None] * quiet}], [{"x": inputs(200, 2)[None]}]
    results = (mixq_onnx.quantize(source, calib=calib, scheme=scheme) for calib in (seen, None))
    with_data, without = (mixq_onnx.compare(source, result.model, unseen).outputs["y"].snr_db for result in results)
    assert with_data > without - 4
