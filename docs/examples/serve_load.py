"""Load the text encoders that serve.py serves with concurrent clients, and print their requests a second.

python serve_load.py reranker-gpu reranker-fp16

A request is a few passages of random tokens. Each client sends its next request when the last is answered.
"""

import argparse
import itertools
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from tritonclient import grpc
from tritonclient.utils import triton_to_np_dtype

VOCABULARY, SHORTEST, START_S = 1000, 8, 1.0


def make_request(inputs: list, arguments: argparse.Namespace, random: np.random.Generator) -> list[grpc.InferInput]:
    """All requests are padded to one length, so that Triton can join them."""
    ids = random.integers(VOCABULARY, size=(arguments.passages, arguments.tokens))
    shortest = min(SHORTEST, arguments.tokens) if arguments.uneven else arguments.tokens
    lengths = random.integers(shortest, arguments.tokens, (arguments.passages, 1), endpoint=True)
    arrays = {"input_ids": ids, "attention_mask": np.arange(arguments.tokens) < lengths, "token_type_ids": 0 * ids}
    request = [grpc.InferInput(each.name, ids.shape, each.datatype) for each in inputs]
    for tensor in request:
        tensor.set_data_from_numpy(arrays[tensor.name()].astype(triton_to_np_dtype(tensor.datatype())))
    return request


def run_client(model: str, arguments: argparse.Namespace, start: float, seed: int) -> list[float]:
    """Return the seconds that each request took, of those that were answered in the timed span."""
    random, latencies = np.random.default_rng(seed), []
    with grpc.InferenceServerClient(arguments.url) as client:
        inputs = client.get_model_metadata(model).inputs
        for request in itertools.cycle([make_request(inputs, arguments, random) for _ in range(16)]):
            sent = time.monotonic()
            client.infer(model, request)
            if (answered := time.monotonic()) > start + arguments.seconds:
                break
            if answered >= start:
                latencies.append(answered - sent)
    return latencies


def count_work(model: str, url: str) -> np.ndarray:
    """Return the rows and the batches that the model has run so far. Triton counts them."""
    with grpc.InferenceServerClient(url) as client:
        (counts,) = client.get_inference_statistics(model).model_stats
    return np.array([counts.inference_count, counts.execution_count])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--url", default="127.0.0.1:8001")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--passages", type=int, default=8, help="in a request")
    parser.add_argument("--tokens", type=int, default=256, help="in a passage, with its padding")
    parser.add_argument("--uneven", action="store_true", help="give the passages random lengths")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--warm-up", type=float, default=10, help="the seconds of load before each model is timed")
    arguments = parser.parse_args()

    with ProcessPoolExecutor(arguments.clients, get_context("spawn")) as pool:
        [*pool.map(time.sleep, [START_S] * arguments.clients)]  # Every process starts before any is timed.
        for model in arguments.models:
            before = count_work(model, arguments.url)
            client = partial(run_client, model, arguments, time.monotonic() + arguments.warm_up)
            latencies = np.concatenate([*pool.map(client, range(arguments.clients))])
            if not latencies.size:
                raise SystemExit(f"{model} answered no request in time: give more --seconds")
            rows, batches = count_work(model, arguments.url) - before
            median, tail = 1000 * np.percentile(latencies, [50, 99])
            print(
                f"{model}: {latencies.size / arguments.seconds:.0f} requests a second, {rows / batches:.0f} passages "
                f"in a batch, latency {median:.1f} ms, and {tail:.1f} ms at the 99th percentile"
            )


if __name__ == "__main__":
    main()
