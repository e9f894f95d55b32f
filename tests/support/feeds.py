"""Input declarations and a tokenizer that need no download."""

import numpy as np
from onnx import TensorProto, helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *"abcdefghij", "é"]
PAD, CLS, SEP = 1, 2, 3


def declared(name, shape, element_type=TensorProto.INT64):
    return helper.make_tensor_value_info(name, element_type, shape)


def text_inputs(batch="batch", length="length"):
    return [declared("input_ids", [batch, length]), declared("attention_mask", [batch, length])]


def ids_of(text):
    return [CLS, *map(WORDS.index, text.split()), SEP]


def save_tokenizer(folder):
    """Like many on the hub, it comes with padding and truncation switched on."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    tokenizer.enable_padding(pad_id=PAD, length=12)
    tokenizer.enable_truncation(12)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def assert_same_feeds(actual, expected):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_array_equal(got[name], wanted[name], strict=True)
