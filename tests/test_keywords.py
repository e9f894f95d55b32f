"""The keywords of the public functions."""

import inspect

import pytest

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.cli.quantize import quantize as command


@pytest.mark.parametrize(
    ("function", "wrong", "right"),
    [
        ("quantize", "sheme", "scheme"),
        ("quantize", "groupsize", "group_size"),
        ("quantize", "calibration", "calib"),
        ("build", "architecture", "architectures"),
        ("export_native", "out", "output"),
        ("session", "provider_option", "provider_options"),
        ("session_options", "device", "device_id"),
    ],
)
def test_a_misspelt_keyword_is_answered_with_the_right_one(function, wrong, right):
    with pytest.raises(MixQError, match=rf"{function}\(\) has no keyword '{wrong}'. Did you mean '{right}'\?"):
        getattr(mixq_onnx, function)("model.onnx", **{wrong: 1})


def test_a_keyword_like_no_other_is_answered_with_them_all():
    with pytest.raises(MixQError, match=r"Its keywords are 'model', 'output', .*'scheme'"):
        mixq_onnx.quantize("model.onnx", xyz=1)


def test_every_flag_of_quantize_is_a_keyword_with_a_type():
    parameters = inspect.signature(mixq_onnx.quantize).parameters
    assert parameters.keys() == {*inspect.signature(command).parameters, "progress"}
    assert parameters["scheme"].annotation == str | None
