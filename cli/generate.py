"""`mixq generate`."""

from pathlib import Path
from typing import Annotated

import typer

from mixq_onnx.cli import display


def generate(
    model: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A folder for ONNX Runtime GenAI, from `mixq build`.")
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 256,
    chat: Annotated[bool, typer.Option(help="Put the prompt into the model's chat template, if it has one.")] = True,
) -> None:
    """Continue a prompt greedily in ONNX Runtime GenAI, and say how fast that was."""
    from mixq_onnx.execution.streaming import Stream

    stream = Stream(model, prompt, tokens, chat)
    for piece in stream:
        display.say_part(piece)
    display.say("")
    first, *later = stream.seconds or [0]  # GenAI's Engine gives no token if the text ends at once.
    rate = f", then {len(later):,} more at {len(later) / sum(later):,.1f} tokens a second" if later else ""
    display.err.print(f"The first token after {stream.prompt_tokens:,} of prompt took {1000 * first:,.0f} ms{rate}")
