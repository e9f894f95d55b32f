"""Finding a tokenizer: a tokenizer.json, or the vocabulary files that older models have in its place."""

from collections.abc import Collection
from pathlib import Path

import tokenizers

from mixq_onnx.data.settings import TOKENIZER_FORMS, Settings, tokenizer_form
from mixq_onnx.support import hub
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra
from mixq_onnx.support.files import StrPath, refuse_lfs_pointer

_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_NEEDED = "a tokenizer.json, a vocab.json with a merges.txt, or a vocab.txt"
_ADVICE = "Put the model's tokenizer_config.json beside it, or give --tokenizer the model's name."


def load_tokenizer(source: StrPath) -> tokenizers.Tokenizer:
    """Load the tokenizer of a folder, of a name on the hub, or of which `source` is a file."""
    first, *_ = files = _files(source)
    for file in filter(Path.is_file, files):
        refuse_lfs_pointer(file)
    is_whole = files == [first] and first.name != "vocab.txt"
    try:
        if is_whole:
            return tokenizers.Tokenizer.from_file(str(first))
        return tokenizers.Tokenizer.from_str(_assemble(*files))
    except MixQError:
        raise
    except Exception as error:  # The libraries raise nothing narrower.
        cause, kind = str(error).strip().partition("\n")[0], "a tokenizer.json" if is_whole else "a vocabulary"
        raise MixQError(f"{first}: can't be read as {kind}: {cause}") from error


def _files(source: StrPath) -> list[Path]:
    path, name = Path(source), str(source)
    if path.is_dir():
        return [path / file for file in _form([file.name for file in path.iterdir()], name)]
    if not path.exists() and path.suffix not in (".json", ".txt") and hub.is_repository_name(name):
        form = _form(names := hub.file_names(name), name)
        for file in _SETTINGS if form != TOKENIZER_FORMS[0] else ():
            if file in names:
                hub.download(name, file)  # It comes to lie beside the vocabulary.
        return [hub.download(name, file) for file in form]
    return [path.with_name(file) for form in TOKENIZER_FORMS if path.name in form for file in form] or [path]


def _form(names: Collection[str], source: str) -> tuple[str, ...]:
    if form := tokenizer_form(names):
        return form
    raise MixQError(f"{source} has no tokenizer. That is {_NEEDED}.")


def _assemble(vocabulary: Path, merges: Path | None = None) -> str:
    """Return the tokenizer.json for a vocabulary, which alone doesn't say how text is split or framed."""
    settings = Settings({name: file for name in _SETTINGS if (file := vocabulary.with_name(name)).is_file()})
    for file in filter(None, (vocabulary, merges)):
        if not file.is_file():
            raise MixQError(f"{file}: no such file. A tokenizer is {_NEEDED}.")
    config = settings.read("tokenizer_config.json")
    if config.get("tokenizer_class") or settings.read("config.json").get("model_type"):
        with needing_extra("data", f"{vocabulary}: reading a tokenizer that has no tokenizer.json"):
            import transformers
        configured = transformers.AutoTokenizer.from_pretrained(vocabulary.parent, trust_remote_code=False)
        if not configured.is_fast:
            raise MixQError(f"{vocabulary}: {type(configured).__name__} has no tokenizer.json form. Give .npz samples.")
        return str(configured.backend_tokenizer.to_str())
    if merges:
        family, bare = _byte_level(vocabulary, merges, bool(config.get("add_prefix_space")))
    else:
        family, bare = _word_piece(vocabulary, config.get("do_lower_case"))
    announce(f"{vocabulary}: no configuration names the tokenizer's class, so it is read as {family}.")
    return str(bare.to_str())


def _byte_level(vocabulary: Path, merges: Path, adds_space: bool) -> tuple[str, tokenizers.ByteLevelBPETokenizer]:
    found = tokenizers.ByteLevelBPETokenizer(str(vocabulary), str(merges), adds_space)
    ids = found.get_vocab()
    # Only byte-level BPE spells a space as Ġ. CLIP's and XLM's mark the ends of words instead.
    if not any(token.startswith("Ġ") for token in ids) or any(token.endswith("</w>") for token in ids):
        raise MixQError(f"{vocabulary}: this is no vocabulary of GPT-2's or RoBERTa's kind. {_ADVICE}")
    found.add_special_tokens([token for token in ("<|endoftext|>", "<s>", "</s>", "<pad>", "<mask>") if token in ids])
    if ids.get("<s>") != 0 or "</s>" not in ids:  # RoBERTa's has <|endoftext|> too.
        return "GPT-2's", found
    found.post_processor = tokenizers.processors.RobertaProcessing(("</s>", ids["</s>"]), ("<s>", ids["<s>"]))
    return "RoBERTa's", found


def _word_piece(vocabulary: Path, lowers: bool | None) -> tuple[str, tokenizers.BertWordPieceTokenizer]:
    ids = tokenizers.models.WordPiece.read_file(str(vocabulary))
    if not {"[CLS]", "[SEP]", "[UNK]"} <= ids.keys() or "<s>" in ids:  # MPNet's has both kinds.
        raise MixQError(f"{vocabulary}: this is no vocabulary of BERT's kind. {_ADVICE}")
    if lowers is None:
        lowers = not any(token.isascii() and token.isalpha() and not token.islower() for token in ids)
    return f"{'uncased' if lowers else 'cased'} BERT's", tokenizers.BertWordPieceTokenizer(ids, lowercase=lowers)
