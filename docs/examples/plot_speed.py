"""Draws docs/performance.svg, with matplotlib: python plot_speed.py LINEAR.json OUT.svg"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

report = json.loads(Path(sys.argv[1]).read_text())
tokens = sorted({row["m"] for row in report["rows"]})


def speeds(scheme, time="us"):
    rows = [row for row in report["rows"] if row["band"].startswith(f"{scheme}/")]
    return [statistics.geometric_mean(row["peer_us"] / row[time] for row in rows if row["m"] == m) for m in tokens]


plt.rcParams["svg.fonttype"] = "none"
figure, axes = plt.subplots(figsize=(8.5, 4.2), layout="constrained")
for scheme in ("w8a8", "fp8", "w4a8", "w4a16"):
    axes.plot(tokens, speeds(scheme), marker="o", label=f"MixQ {scheme}")
axes.plot(tokens, speeds("fp8", "torch_fp8_us"), "k--", marker=".", label="PyTorch FP8,\nwithout quantizing")
axes.axhline(2, color="grey", linestyle=":", label="8-bit limit: half the bytes,\ntwice the rate")
axes.axhline(1, color="grey", label="cuBLAS fp16")
axes.set(xscale="log", ylim=(0, None), xlabel="tokens in a call (M)", ylabel="speed over fp16", title=report["device"])
axes.set_xticks(tokens, map(str, tokens))
axes.minorticks_off()
figure.legend(loc="outside right center", frameon=False)
figure.savefig(sys.argv[2])
