"""What a transformer's input is for, judging by the names that exporters give."""

import re
from collections.abc import Iterable
from enum import Enum


class Role(Enum):
    """Each value is the pattern of the input's name."""

    IDS = r"(input_|input_word_|token_)?ids|(input_)?tokens"
    MASK = r"(attention_|attn_|input_|encoder_attention_)?mask"
    TOKEN_TYPES = r"(token_type|segment|input_type)_ids"
    POSITIONS = r"position_ids|positions"
    CACHE_POSITIONS = r"cache_position"
    DECODER_IDS = r"decoder_input_ids"
    DECODER_MASK = r"decoder_attention_mask"
    SWITCH = r"use_cache(_branch)?|(num_)?logits_to_keep"
    OFFSETS = r"cumulative_sequence_lengths"
    PAST_LENGTHS = r"past_sequence_lengths"
    PAGE_TABLE = r"block_table(_windowed)?"
    LENGTH_BOUNDS = r"attention_metadata"
    LOGIT_ROWS = r"logits_indices"
    CACHE = r"past([._\d].*)?|(key|value|k|v|kv)_cache.*"


def role_of(name: str) -> Role | None:
    # TensorFlow adds ":0", and PyTorch ".1".
    return next((role for role in Role if re.fullmatch(rf"(?:{role.value})([:.]\d+)?", name, re.IGNORECASE)), None)


def has_cache(inputs: Iterable[str]) -> bool:
    """Return whether a model with these inputs keeps keys and values between calls, as one that generates does."""
    return Role.CACHE in map(role_of, inputs)


def is_paged(inputs: Iterable[str]) -> bool:
    """Return whether a model with these inputs takes its sequences end to end, and has its cache in pages."""
    return Role.PAGE_TABLE in map(role_of, inputs)
