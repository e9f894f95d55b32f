"""The two loops of ONNX Runtime GenAI: its Generator for a batch, and its Engine for a model with a paged cache.

Both always pick the likeliest token.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mixq_onnx.execution.cuda import usable_gpu
from mixq_onnx.execution.genai import asks_for_cuda
from mixq_onnx.support.errors import MixQError


class Generating:
    """This holds a folder's model. With `exact` lengths, no text ends early."""

    def __init__(self, folder: Path, decoder: dict[str, Any], *, exact: bool = False) -> None:
        """`decoder` is that entry of the folder's configuration."""
        self.genai, self._exact = _import_genai(on_gpu=asks_for_cuda(decoder)), exact
        self.model = self.genai.Model(str(folder))
        self._engine = self.genai.Engine(self.model) if "block_table" in decoder.get("inputs", {}) else None

    def tokens(self, prompts: Sequence[np.ndarray], counts: Sequence[int]) -> Iterator[dict[int, int]]:
        """Yield each step's tokens by the number of their prompt, up to so many for each.

        Only a paged model takes uneven lengths.
        """
        return self._serve(prompts, counts) if self._engine else self._generate(np.stack(prompts), max(counts))

    def start(self, prompts: np.ndarray, count: int) -> Any:
        """Return a Generator that has read a batch of prompts."""
        search, length = self.genai.GeneratorParams(self.model), prompts.shape[1] + count
        search.set_search_options(batch_size=len(prompts), max_length=length, do_sample=False)
        if self._exact:
            search.set_search_options(min_length=length)
        generator = self.genai.Generator(self.model, search)
        generator.append_tokens(prompts.astype(np.int32))
        return generator

    def _generate(self, prompts: np.ndarray, count: int) -> Iterator[dict[int, int]]:
        generator = self.start(prompts, count)
        while not generator.is_done():
            generator.generate_next_token()
            yield dict(enumerate(generator.get_next_tokens().tolist()))

    def _serve(self, prompts: Sequence[np.ndarray], counts: Sequence[int]) -> Iterator[dict[int, int]]:
        engine, flags, requests = self._engine, self.genai.EngineEventFlags, {}
        assert engine
        for number, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
            limits = self.genai.RequestOptions()
            limits.set_max_session_tokens(len(prompt) + count)
            turn = self.genai.TurnOptions(request := engine.create_request(options=limits))
            turn.set_do_sample(False)
            turn.set_max_generated_tokens(count)
            if self._exact:
                turn.set_min_generated_tokens(count)
            request.begin_turn(prompt.astype(np.int32), turn)
            requests[request] = number
        buffer = engine.create_event_buffer(2 * len(prompts))
        while engine.has_pending_requests():
            events = [(event.request, int(event.flags), event) for event in engine.run(buffer)]
            if failed := [event.error_code for _, bits, event in events if bits & int(flags.FAILED)]:
                raise MixQError(f"GenAI's Engine failed a request: {failed[0]}")
            tokens = {requests[request]: event.token for request, bits, event in events if bits & int(flags.TOKEN)}
            for request, bits, _ in events:
                if bits & int(flags.TURN_FINISHED):
                    request.close()  # This frees its pages for those that wait.
            yield tokens


def _import_genai(*, on_gpu: bool) -> Any:
    if on_gpu:
        usable_gpu()  # This also loads pip's CUDA libraries, which GenAI doesn't find by itself.
    try:
        import onnxruntime_genai
    except ImportError as error:
        raise MixQError(f"generating needs ONNX Runtime GenAI: pip install onnxruntime-genai-cuda ({error})") from error
    return onnxruntime_genai
