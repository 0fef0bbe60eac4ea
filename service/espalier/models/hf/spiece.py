"""Tokenizers that were saved as a SentencePiece model alone, read as transformers 4 read them.

Only version 4's Python tokenizers save such a folder. Version 5 converts it to a tokenizer that places "▁"
differently around added tokens, which is what SIDs are, so a prompt would not be the one of training.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import sentencepiece
from transformers import AddedToken
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

_SPACE = "▁"


def _stripping(token: Any) -> Any:
    return AddedToken(str(token), lstrip=True, rstrip=True)


class _Tokenizer(SentencePieceBackend):  # type: ignore[misc]
    defaults: ClassVar[dict[str, Any]]

    def __init__(self, *, strips: bool, **saved: Any) -> None:
        """If it `strips`, an added token takes the whitespace on both of its sides."""
        given = {name: value for name, value in saved.items() if value is not None}
        self.settings = {"legacy": True, "add_prefix_space": True} | self.defaults | given
        if strips:
            named = [str(self.settings.get(f"{role}_token")) for role in ("bos", "eos", "unk", "pad")]
            self.settings["added_tokens_decoder"] = {
                id: token if str(token) in named else _stripping(token)
                for id, token in saved["added_tokens_decoder"].items()
            }
        super().__init__(**self.settings)

    def tokenize(self, text: str, **options: Any) -> list[str]:
        """A legacy tokenizer puts "▁" before each stretch of text. Any other puts one before the whole."""
        if self.legacy or not text:
            return list(super().tokenize(text, **options))
        text = _SPACE * self.settings["add_prefix_space"] + text.replace(_SPACE, " ")
        tokens: list[str] = super().tokenize(text, **options)
        before_special = len(tokens) > 1 and tokens[0] == _SPACE and tokens[1] in self.all_special_tokens
        return tokens[before_special:]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """Every "▁" shows as a space, so that a sample prompt hides none."""
        text = bytearray()
        for token in tokens:
            is_byte = self.sp_model.is_byte(self.sp_model.piece_to_id(token))
            text += bytes.fromhex(token[3:-1]) if is_byte else token.replace(_SPACE, " ").encode()
        return text.decode(errors="replace")


class _Llama(_Tokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "tokenizer.model"}
    defaults: ClassVar = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}

    def build_inputs_with_special_tokens(self, ids: list[int], _: None = None) -> list[int]:
        before = [self.bos_token_id] * self.settings.get("add_bos_token", True)
        after = [self.eos_token_id] * self.settings.get("add_eos_token", False)
        return [*before, *ids, *after]


class _T5(_Tokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "spiece.model"}
    defaults: ClassVar = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

    def __init__(self, **saved: Any) -> None:
        # Sentinels count down from the end of the vocabulary. Older versions do not list them.
        count = saved.get("extra_ids", 100)
        last = len(sentencepiece.SentencePieceProcessor(saved["vocab_file"])) + count - 1
        sentinels = {last - i: AddedToken(f"<extra_id_{i}>", special=True) for i in range(count)}
        if saved["strips"]:  # Unlike Llama's, its EOS did so too.
            saved["eos_token"] = _stripping(saved.get("eos_token", "</s>"))
        super().__init__(**saved | {"added_tokens_decoder": sentinels | saved["added_tokens_decoder"]})

    def build_inputs_with_special_tokens(self, ids: list[int], _: None = None) -> list[int]:
        return ids if ids[-1:] == [self.eos_token_id] else [*ids, self.eos_token_id]


def load(model: Path, config: Mapping[str, Any]) -> Any:
    """`config` is the tokenizer_config.json beside `model`. A fault in either raises ValueError."""
    try:
        sentencepiece.SentencePieceProcessor(str(model))
    except (OSError, RuntimeError):
        raise ValueError(f"{model.name} is not a SentencePiece model; was it downloaded in full?") from None
    family, name = (_T5, "T5Tokenizer") if model.name == "spiece.model" else (_Llama, "LlamaTokenizer")
    if (saved_by := config.get("tokenizer_class", name)).removesuffix("Fast").lower() != name.lower():
        raise ValueError(f"a {saved_by} needs its tokenizer.json; load and save it with use_fast=True")
    # Version 4.34 stopped stripping, and began to list each added token with its settings.
    return family.from_pretrained(model.parent, strips="added_tokens_decoder" not in config)
