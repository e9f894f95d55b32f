"""A detector is judged by the objects that it finds, and a broken one fails even where it finds none."""

import numpy as np
import pytest

from mixq_onnx.metrics.outputs import Accumulator
from mixq_onnx.metrics.thresholds import COARSE, Thresholds

PICTURE = {"pixel_values": np.zeros((1, 3, 4, 4), np.float32)}
QUERIES = 60
KINDS = pytest.mark.parametrize("kind", ["softmax", "sigmoid", "labels"])


def detected(objects=3, seed=0):
    """Return the logits of 8 classes and the boxes, as centres and sizes. The first queries have objects."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-5, 1, (1, QUERIES, 8))
    logits[0, range(objects), range(objects)] = 4
    return logits, np.concatenate([rng.uniform(0.2, 0.8, (1, QUERIES, 2)), rng.uniform(0.05, 0.2, (1, QUERIES, 2))], 2)


def outputs(kind, logits, boxes):
    if kind == "labels":
        corners = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], 2)
        return {"boxes": 640 * corners, "scores": 1 / (1 + np.exp(-logits.max(2))), "labels": logits.argmax(2)}
    if kind == "softmax":
        return {"logits": np.pad(logits, [(0, 0), (0, 0), (0, 1)], constant_values=1), "pred_boxes": boxes}
    return {"output_0": boxes, "output_1": logits}


def judge(kind, source, other, limits=None, feed=PICTURE):
    """Return the metrics of the boxes, and the failures."""
    accumulator = Accumulator()
    accumulator.add(feed, outputs(kind, *source), outputs(kind, *other), "cat.png")
    found = accumulator.result()
    return next((x for x in found if x.detections is not None), None), " ".join(
        (limits or Thresholds()).failures(found)
    )


@KINDS
@pytest.mark.parametrize("objects", [0, 3])
def test_swapped_queries_and_stray_boxes_are_harmless(kind, objects):
    logits, boxes = detected(objects)
    strayed, order = boxes.copy(), np.random.default_rng(0).permutation(QUERIES)
    strayed[0, -8:] = 0.99
    for other in ((logits, strayed), (logits[:, order], strayed[:, order])):
        metrics, failures = judge(kind, (logits, boxes), other)
        assert (failures, metrics.detections) == ("", objects)
        assert metrics.same_detections == metrics.box_iou == (1 if objects else None)


@KINDS
@pytest.mark.parametrize(("change", "share"), [("lost", 2 / 3), ("added", 3 / 4), ("class", 2 / 4), ("moved", 2 / 4)])
def test_one_changed_object_fails_and_its_picture_is_named(kind, change, share):
    logits, boxes = detected(4 if change == "added" else 2 if change == "lost" else 3)
    if change == "class":
        logits[0, 0] = logits[0, 0, ::-1]
    if change == "moved":
        boxes[0, 0, 0] += boxes[0, 0, 2] / 2
    metrics, failures = judge(kind, detected(), (logits, boxes))
    assert metrics.same_detections == pytest.approx(share)
    assert "(--min-same-detections), for cat.png" in failures


def test_a_score_may_cross_the_limit():
    source, other = detected(), detected()
    source[0][0, 0, 0], other[0][0, 0, 0] = 0.1, -0.1
    assert judge("sigmoid", source, other)[0].same_detections == judge("sigmoid", other, source)[0].same_detections == 1


def test_small_boxes_that_all_slip_fail_by_their_iou():
    logits, boxes = detected()
    slipped = boxes.copy()
    slipped[..., 0] += boxes[..., 2] / 5
    metrics, failures = judge("softmax", (logits, boxes), (logits, slipped))
    assert metrics.box_iou == pytest.approx(2 / 3)
    assert "--min-box-iou" in failures


@KINDS
@pytest.mark.parametrize("limits", [Thresholds(), COARSE], ids=["8-bit", "4-bit"])
def test_a_broken_detector_fails_where_nothing_is_confident(kind, limits):
    (logits, boxes), (other_logits, other_boxes) = detected(0), detected(0, seed=1)
    with_nan = boxes.copy()
    with_nan[0, -1] = np.nan
    broken = {
        "other boxes": (logits, other_boxes),
        "one box": (logits, np.broadcast_to(boxes.mean(1), boxes.shape)),
        "halved boxes": (logits, boxes / 2),
        "NaN": (logits, with_nan),
        "other scores": (other_logits, boxes),
        "another picture": (other_logits, other_boxes),
    }
    assert [name for name, other in broken.items() if not judge(kind, (logits, boxes), other, limits)[1]] == []


def test_four_values_for_each_token_are_no_boxes():
    logits, boxes = detected()
    text = {"input_ids": np.ones((1, QUERIES), np.int64)}
    metrics, failures = judge("sigmoid", (logits, boxes), (logits[:, ::-1], boxes[:, ::-1]), feed=text)
    assert metrics is None
    assert "snr_db" in failures
