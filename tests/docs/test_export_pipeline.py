import json
import runpy
from pathlib import Path

import onnx
import torch
import transformers
from support.feeds import save_tokenizer

from mixq_onnx.models.families import FAMILIES

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "export_pipeline.py"


def test_the_gate_releases_a_good_model_and_holds_back_one_that_misses(tmp_path):
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**FAMILIES["bert"].tiny)).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    (tmp_path / "seen.txt").write_text("a b c d\ne f g h i j\n")
    (tmp_path / "unseen.txt").write_text("j a\nc c e g i b d\n")
    main = runpy.run_path(str(EXAMPLE))["main"]
    arguments = [str(tmp_path / name) for name in ("", "seen.txt", "unseen.txt")]

    assert main([*arguments, str(tmp_path / "good")]) == 0
    nodes = onnx.load(tmp_path / "good/release.onnx").graph.node
    assert sum(node.op_type.startswith("MixQ") for node in nodes) == 8  # 12 layers, with Q, K and V merged.

    assert main([*arguments, str(tmp_path / "strict"), "--min-cosine", "1"]) == 1
    assert not (tmp_path / "strict/release.onnx").exists()
    assert not json.loads((tmp_path / "strict/report.json").read_text())["passed"]
