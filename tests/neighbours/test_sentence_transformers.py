"""The ONNX backend of sentence-transformers, which is Optimum, loads a quantized folder as it is."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.checkpoints import SENTENCES, TEXT_SIZES, save_checkpoint, save_sentence_model
from support.gpu import needs_gpu

import mixq_onnx

pytest.importorskip("optimum.onnxruntime")
library = pytest.importorskip("sentence_transformers")

EMBEDDERS = {"mean": "BertModel", "cls": "DistilBertModel", "lasttoken": "Qwen3ForCausalLM"}
QUANTIZE = """
import sys, mixq_onnx
for name in sys.argv[1:]:
    mixq_onnx.quantize(name, f"{name}-mixq", calib="text.txt", fuse_attention=name == "mean")
"""
ON_CPU = {"backend": "onnx", "device": "cpu"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Optimum needs an older transformers than the export does. It comes from PYTHONPATH, which is left out here."""
    root = tmp_path_factory.mktemp("models")
    for pooling, architecture in EMBEDDERS.items():
        save_sentence_model(root / pooling, architecture, pooling)
    save_checkpoint(root / "reranker", "BertForSequenceClassification", num_labels=1, **TEXT_SIZES)
    (root / "text.txt").write_text("\n".join(SENTENCES))
    environment = os.environ | {"PYTHONPATH": "", "MIXQ_CACHE_DIR": str(root / "cache")}
    subprocess.run([sys.executable, "-c", QUANTIZE, *EMBEDDERS, "reranker"], cwd=root, env=environment, check=True)
    return root


def assert_same_embeddings(model, source):
    actual, expected = model.encode(SENTENCES), library.SentenceTransformer(str(source), device="cpu").encode(SENTENCES)
    similarities = actual @ expected.T
    assert similarities.diagonal().min() > 0.999
    assert similarities.argmax(1).tolist() == [*range(len(SENTENCES))]


@pytest.mark.parametrize("pooling", EMBEDDERS)
def test_through_optimum_the_embeddings_are_the_sources(pooling, folders):
    options = {"provider": "CPUExecutionProvider"}
    model = library.SentenceTransformer(str(folders / f"{pooling}-mixq"), model_kwargs=options, **ON_CPU)
    assert_same_embeddings(model, folders / pooling)


def test_through_optimum_a_cross_encoder_gives_the_sources_scores(folders):
    pairs = [(SENTENCES[0], other) for other in SENTENCES]
    model = library.CrossEncoder(
        str(folders / "reranker-mixq"), model_kwargs={"provider": "CPUExecutionProvider"}, **ON_CPU
    )
    expected = library.CrossEncoder(str(folders / "reranker"), device="cpu").predict(pairs)
    np.testing.assert_allclose(model.predict(pairs), expected, atol=np.ptp(expected) / 10)


@needs_gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="Optimum needs a PyTorch with CUDA")
def test_through_optimum_the_library_gets_the_kernels(folders):
    folder = folders / "mean-mixq"
    options = {"provider": "CUDAExecutionProvider", "session_options": mixq_onnx.session_options(folder / "model.onnx")}
    assert_same_embeddings(
        library.SentenceTransformer(str(folder), backend="onnx", model_kwargs=options), folders / "mean"
    )
