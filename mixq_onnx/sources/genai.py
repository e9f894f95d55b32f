"""The graphs that a configuration of ONNX Runtime GenAI names."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from mixq_onnx.data.companions import GENAI_CONFIG
from mixq_onnx.data.settings import Settings
from mixq_onnx.support.errors import MixQError


def named_graphs(settings: Settings) -> list[str]:
    """Return each graph's path from the configuration's folder, with the decoder last."""
    model = settings.read(GENAI_CONFIG).get("model")
    parts = sorted(model.items(), key=lambda item: item[0] == "decoder") if isinstance(model, dict) else []
    files = (part.get("filename") for _, part in parts if isinstance(part, dict))
    return [*dict.fromkeys(file.removeprefix("./") for file in files if file and isinstance(file, str))]


def configured_models(
    files: Sequence[str], graphs: Sequence[str], fetch: Callable[[str], Path]
) -> dict[str, list[str]]:
    """Return the named graphs of each folder whose configuration names several of the `graphs`."""
    found = {}
    for config in (file for file in files if PurePosixPath(file).name == GENAI_CONFIG):
        folder, settings = config.rpartition("/")[0], Settings({GENAI_CONFIG: fetch(config)})
        with suppress(MixQError):  # A damaged file is reported if its folder is the one that is chosen.
            found[folder] = [name for name in named_graphs(settings) if str(PurePosixPath(folder, name)) in graphs]
    return {folder: names for folder, names in found.items() if len(names) > 1}
