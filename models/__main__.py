"""`python -m mixq_onnx.models`."""

from mixq_onnx.cli.main import run
from mixq_onnx.cli.models import app

run(app, "python -m mixq_onnx.models")
