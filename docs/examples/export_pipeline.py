"""PyTorch -> ONNX -> mixq_onnx.quantize -> a gate for CI, for a Hugging Face text encoder.

    python export_pipeline.py sentence-transformers/all-MiniLM-L6-v2 calibration.txt evaluation.txt build/

It leaves release.onnx only if the quantized model passes, and exits with 1 if it doesn't.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
import transformers

import mixq_onnx


class Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export(name: str, path: Path) -> None:
    # Both sizes are above 1 and the mask has a hole, so that tracing fixes neither.
    example = torch.ones(2, 3, dtype=torch.int64), torch.tensor([[1, 1, 1], [1, 1, 0]])
    torch.onnx.export(
        Encoder(name).eval(),
        example,
        path,
        input_names=["input_ids", "attention_mask"],
        output_names=["last_hidden_state"],
        dynamic_shapes=[{0: "batch", 1: "sequence"}] * 2,
        verbose=False,
    )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder, with a tokenizer.json")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("evaluation", type=Path, help="text that calibration doesn't see")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--min-cosine", type=float, default=0.999)
    args = parser.parse_args(arguments)

    args.folder.mkdir(parents=True, exist_ok=True)
    source, candidate = args.folder / "source.onnx", args.folder / "candidate.onnx"
    export(args.model, source)
    mixq_onnx.quantize(source, candidate, calib=args.calibration, tokenizer=args.model, dtype="fp16")
    comparison = mixq_onnx.compare(
        source, candidate, args.evaluation, tokenizer=args.model, min_cosine=args.min_cosine, layers=True
    )
    (args.folder / "report.json").write_text(json.dumps(comparison.to_dict(), indent=2), encoding="utf-8")
    (args.folder / "report.html").write_text(comparison.to_html(), encoding="utf-8")
    if not comparison.passed:
        print(*comparison.failures, sep="\n", file=sys.stderr)
        return 1
    candidate.replace(args.folder / "release.onnx")
    return 0


if __name__ == "__main__":
    sys.exit(main())
