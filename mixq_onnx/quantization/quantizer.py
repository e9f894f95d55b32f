"""One calibrated model, which can be quantized in any number of ways."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mixq_onnx.data import Feeds
from mixq_onnx.graph.model import Model
from mixq_onnx.passes.attention.report import AttentionBlock
from mixq_onnx.passes.linear.replace import PackedLayer, QuantizedLayer, replace_layers
from mixq_onnx.quantization.base_model import Target
from mixq_onnx.quantization.calibration.statistics import Statistics
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.groups import Group
from mixq_onnx.quantization.planning.recipes import Recipes, make_recipes
from mixq_onnx.quantization.rounding.packing import pack_layer
from mixq_onnx.quantization.rounding.second_pass import pack_compensated
from mixq_onnx.support.progress import Progress, counted
from mixq_onnx.support.scratch import Scratch
from mixq_onnx.verification.rewrites import Rewrites


@dataclass(frozen=True)
class Built:
    model: Model
    layers: tuple[QuantizedLayer, ...]
    recipes: Recipes
    notes: tuple[str, ...]
    attention: tuple[AttentionBlock, ...]
    probes: int


@dataclass(frozen=True)
class Job:
    source: Model
    target: Target
    groups: Sequence[Group]
    statistics: Statistics | None
    """None if there is no data."""
    feeds: Feeds
    """What calibration ran on."""
    high_effort: bool
    folder: Path | None
    progress: Progress
    rewrites: Rewrites

    def build(self, choices: Mapping[str, Choice]) -> Built:
        """`choices` has every layer of the groups, in the order for the result."""
        recipes = make_recipes(self.groups, choices, self.statistics, self.high_effort, self.progress)
        model, targets = self.target.holding(recipe.choice for recipe in recipes.values())
        watched = self.rewrites.verifier.thinning.watched
        packed: Iterator[PackedLayer] = (pack_layer(watched(targets[key]), recipes[key]) for key in choices)
        if self.high_effort and self.statistics:
            packed = pack_compensated(
                self.source, self.feeds, self.groups, self.statistics, recipes, targets, self.folder
            )
        model, layers = replace_layers(
            model, counted(packed, "Quantizing", len(choices), self.progress), Scratch(self.folder)
        )
        by_key = {layer.key: layer for layer in layers}
        model = replace(model, name=f"the quantized form of {self.source.name}")
        done = self.rewrites.apply(model, targets)
        return Built(done.model, tuple(by_key[key] for key in choices), recipes, done.notes, done.blocks, done.probes)
