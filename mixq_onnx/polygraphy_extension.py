"""This module fits plain `polygraphy run` to MixQ models. Polygraphy loads it for every model, so it starts light."""

import argparse
import atexit
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polygraphy import config
from polygraphy.logger import G_LOGGER
from polygraphy.tools import args as tool_args
from polygraphy.tools.args.base import BaseArgs
from polygraphy.tools.script import safe

from mixq_onnx.support.errors import MixQError

if TYPE_CHECKING:
    from mixq_onnx.graph.model import Model

_LOAD_PLUGINS = "import mixq_onnx\nmixq_onnx.load_plugins()"


def argument_groups() -> list["MixQArgs"]:
    """Return our arguments. This is the entry point `polygraphy.run.plugins`."""
    if not find_spec("tensorrt") and find_spec("tensorrt_rtx"):
        config.USE_TENSORRT_RTX = True  # The only one installed. Polygraphy needs to know before it adds its options.
    return [MixQArgs()]


class MixQArgs(BaseArgs):
    """
    MixQ: models and engines made by mixq-onnx, which get its TensorRT plugins and tolerances that fit their schemes.

    Depends on:

        - ModelArgs
        - ComparatorCompareArgs
        - DataLoaderArgs
        - TrtConfigArgs
        - TrtLoadNetworkArgs
        - TrtRunnerArgs
    """

    def add_parser_args_impl(self) -> None:
        self.group.add_argument(
            "--mixq",
            action=argparse.BooleanOptionalAction,
            help="Whether to treat the model as a MixQ model. By default, it is one if it has MixQ nodes or layers.",
        )

    def parse_impl(self, args: argparse.Namespace) -> None:
        model = self.arg_groups[tool_args.ModelArgs]
        if args.mixq is False or not ((op_types := _mixq_ops(model.path, str(model.model_type))) or args.mixq):
            return
        self._fit_tolerances(args, op_types)
        if "trt" in (args.runners or ()):
            # Opt-in in TensorRT 10, which would otherwise run an fp16 model's other layers in fp32.
            self.arg_groups[tool_args.TrtLoadNetworkArgs].strongly_typed = True
            self._register_plugins(op_types)
            if model.model_type == "onnx":
                from mixq_onnx.graph.load import load_model
                from mixq_onnx.graph.prepare import prepare

                with suppress(MixQError):  # Polygraphy reports a broken model itself.
                    self._fit_profile(prepared := prepare(load_model(model.path)))
                    _warn_of_bodies(prepared)
                    model.path = _readable_copy(prepared, bool(getattr(args, "gen_script", None))) or model.path

    def _fit_tolerances(self, args: argparse.Namespace, op_types: set[str]) -> None:
        """The default, 1e-5 for every element, fails any quantized model. A choice of the user's own stands."""
        chose_function = args.compare is not self.group.get_default("compare") or args.compare_func_script
        if chose_function or any((args.rtol, args.atol, args.check_error_stat, args.error_quantile)):
            return
        from mixq_onnx.quantization.planning.schemes import default_thresholds

        limits = default_thresholds(op_types).limits()
        cosine = self.arg_groups[tool_args.CompareFuncCosineSimilarityArgs]
        snr = self.arg_groups[tool_args.CompareFuncSnrArgs]
        cosine.cosine_similarity_threshold = {"": limits["min_cosine"], **(cosine.cosine_similarity_threshold or {})}
        snr.snr_threshold = {"": limits["min_snr"], **(snr.snr_threshold or {})}
        self.arg_groups[tool_args.ComparatorCompareArgs].compare_funcs = ["cosine_similarity", "snr"]
        G_LOGGER.info("MixQ model: comparing by cosine_similarity and snr instead of simple. Their options apply.")

    def _fit_profile(self, model: "Model") -> None:
        """Told no shapes, Polygraphy sets every dynamic dimension to 1, and the engine refuses the saved inputs."""
        builder = self.arg_groups[tool_args.TrtConfigArgs]
        saved = self.arg_groups[tool_args.DataLoaderArgs].load_inputs_paths
        if builder.profile_dicts or not saved:
            return
        from mixq_onnx.data import load_feeds
        from mixq_onnx.plugins.tensorrt.builder import shape_tensors
        from mixq_onnx.plugins.tensorrt.profiles import covering

        try:
            feeds = (feed for file in saved for feed in load_feeds(file, model.inputs, defaults=model.defaults))
            # TensorRT takes an input with a default for a constant.
            taken = ({value.name: feed[value.name] for value in model.inputs} for feed in feeds)
            builder.profile_dicts = [covering(taken, shape_tensors(model))]
        except MixQError as error:
            G_LOGGER.warning(f"MixQ model: no shapes are taken from the saved inputs. {error}")

    def _register_plugins(self, op_types: set[str]) -> None:
        from mixq_onnx.ops import known_op
        from mixq_onnx.plugins.tensorrt import library

        try:
            library.register_plugins(map(known_op, op_types))
        except MixQError as error:
            G_LOGGER.critical(str(error))
        # Only runners are asked for lines of the script, and one saved with --gen-script needs the plugins too.
        runner = self.arg_groups[tool_args.TrtRunnerArgs]
        add_runner = runner.add_to_script

        def add_with_plugins(script: Any) -> Any:
            script.append_preimport(safe(_LOAD_PLUGINS))
            return add_runner(script)

        runner.add_to_script = add_with_plugins


def _readable_copy(model: "Model", for_a_script: bool) -> str | None:
    """Return the path of a copy whose INT8 tables TensorRT can read, if the model has any. It is gone at exit."""
    from mixq_onnx.graph.temporary import as_file
    from mixq_onnx.passes.normalize.expand import with_dequantized_tables

    if (changed := with_dequantized_tables(model)) is model:
        return None
    if for_a_script:
        G_LOGGER.warning("MixQ model: TensorRT can't read its INT8 tables. Give a script `mixq build`'s engine.")
        return None
    atexit.register((files := ExitStack()).close)
    return str(files.enter_context(as_file(changed)))


def _warn_of_bodies(model: "Model") -> None:
    """Polygraphy gives TensorRT the file as it is, and only `mixq build` adapts the layers inside an If or a loop."""
    from mixq_onnx.graph.branches import holds_mixq

    if holder := next(filter(holds_mixq, model.proto.graph.node), None):
        G_LOGGER.warning(
            f"MixQ model: TensorRT may refuse its layers inside {holder.op_type}. "
            "If so, make the engine with `mixq build`, and give that to `polygraphy run --trt`."
        )


def _mixq_ops(path: str | None, kind: str) -> set[str]:
    if not path or kind not in ("onnx", "engine") or not Path(path).is_file() or not Path(path).stat().st_size:
        return set()
    from mixq_onnx.graph.load import read_graph
    from mixq_onnx.graph.walk import model_nodes
    from mixq_onnx.ops import op_of
    from mixq_onnx.plugins.tensorrt.library import op_types_in

    if kind == "engine":
        return op_types_in(Path(path))
    try:
        return {node.op_type for node in model_nodes(read_graph(Path(path))[0]) if op_of(node.op_type)}
    except MixQError:
        return set()  # Polygraphy reports a broken model itself.
