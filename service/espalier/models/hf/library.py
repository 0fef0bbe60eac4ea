"""The way in to transformers. It loads no remote code and no pickles."""

import json
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from espalier.errors import InvalidInput

try:
    import huggingface_hub
    import transformers
except ModuleNotFoundError as missing:
    raise InvalidInput(f"imported models need {missing.name}: pip install 'espalier-serve[hf]'") from None

Transformer: TypeAlias = Any  # A transformers model with its output layer.
Tokenizer: TypeAlias = Any

ARCHITECTURES = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "t5")
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
ROUNDING = {torch.float32: 2e-3, torch.bfloat16: 1.0}  # How far two sound ways to one score may differ.

_SHARDS = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")  # The first is read.
_HUB_FILES = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja"]


def silence() -> None:
    """Turn off the library's progress bars and advice, for a command that reports problems itself."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def find_checkpoint(name: str) -> Path:
    """The folder `name`, or else the local copy of the hub's model of that name."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise InvalidInput(f"{name} is a file; name the folder that holds config.json")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_HUB_FILES))
    except Exception as error:  # The hub client's errors have no common base.
        raise InvalidInput(f"{name} is not a folder, nor a model on the hub: {_reason(error)}") from None


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that define the network."""
    if any(folder.glob("adapter_*")) and not any(folder.glob("model*.safetensors")):
        raise InvalidInput(
            f"{folder} holds an adapter. Merge it into its base model, "
            "and name the tokenizer that training saved with --tokenizer"
        )
    if not (folder / "config.json").is_file():
        raise InvalidInput(f"{folder} has no config.json")
    if (folder / "model.safetensors").is_file():
        return [folder / "config.json", folder / "model.safetensors"]
    if not (folder / _SHARDS).is_file():
        raise InvalidInput(
            f"{folder} has no model.safetensors. "
            "Pickled weights are never read; save_pretrained converts them"
        )
    try:
        shards = sorted(set(json.loads((folder / _SHARDS).read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InvalidInput(f"{folder / _SHARDS} does not list the weights' files") from None
    present = [path.name for path in folder.glob("*.safetensors")]
    for shard in shards:
        if shard not in present:
            raise InvalidInput(
                f"{folder / _SHARDS} names {shard!r}, which is not a safetensors file beside it"
            )
    return [folder / name for name in ("config.json", _SHARDS, *shards)]


def load_config(folder: Path) -> Any:
    checkpoint_files(folder)
    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if fields.get("model_type") in ARCHITECTURES:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Whatever the library makes of a user's file.
        raise InvalidInput(f"cannot read {folder / 'config.json'}: {_reason(error)}") from None
    raise InvalidInput(
        f"{folder} has the model type {fields.get('model_type')!r}; supported are {', '.join(ARCHITECTURES)}"
    )


def load_network(folder: Path, device: str, precision: str) -> Transformer:
    config = load_config(folder)
    family = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    try:
        network, loading = family.from_pretrained(
            folder,
            dtype=PRECISIONS[precision],
            attn_implementation="sdpa",
            use_safetensors=True,
            trust_remote_code=False,
            generation_config=transformers.GenerationConfig(),  # Sampling settings are no part of a score.
            ignore_mismatched_sizes=True,  # So that the check below can name them.
            output_loading_info=True,
        )
    except Exception as error:
        raise InvalidInput(f"cannot load the weights in {folder}: {_reason(error)}") from None
    if unset := sorted([*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])]):
        raise InvalidInput(f"{folder} has no weights for {unset[0]} in the shape that config.json gives")
    network.to(device).requires_grad_(False)
    return network


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer as the version that saved it ran it.

    AutoTokenizer keeps only the vocabulary of Llama's, T5's or Qwen's, and applies today's rules to it.
    """
    saved = next((folder / name for name in _VOCABULARIES if (folder / name).is_file()), None)
    if saved is None:  # The library would make up an empty one.
        raise InvalidInput(
            f"{folder} has no tokenizer: none of {', '.join(_VOCABULARIES)}. "
            "Save it there, or name its folder with --tokenizer"
        )
    try:
        if saved.name == "tokenizer.json":
            return transformers.TokenizersBackend.from_pretrained(folder)
        if saved.name == "vocab.json":
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        from espalier.models.hf import spiece

        config = folder / "tokenizer_config.json"
        return spiece.load(saved, json.loads(config.read_bytes()) if config.is_file() else {})
    except ModuleNotFoundError as missing:
        raise InvalidInput(f"{saved} needs {missing.name}: pip install 'espalier-serve[hf]'") from None
    except Exception as error:
        raise InvalidInput(f"cannot load the tokenizer in {folder}: {_reason(error)}") from None


def chat_text(tokenizer: Tokenizer, turns: list[dict[str, str]]) -> str:
    """`turns` and the start of a reply with no reasoning. The library renders it in Jinja's sandbox."""
    if not tokenizer.chat_template:
        raise InvalidInput("--chat needs --chat-template, or a tokenizer that has a chat template")
    try:
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(tokenizer.apply_chat_template(turns, **options))
    except Exception as error:
        raise InvalidInput(f"the chat template failed: {_reason(error)}") from None


def longest_sequence(config: Any) -> int | None:
    """How many tokens the network can attend over in full. T5's relative positions have no limit."""
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "sliding_window")]
    return None if config.is_encoder_decoder else min(limit for limit in limits if limit)


def plain_log_probs(network: Transformer, prompt: list[int], start: list[int], answer: list[int]) -> Tensor:
    """[answer tokens, vocabulary], by one ordinary forward pass. `start` comes before the answer."""
    ids = torch.tensor([prompt + start + answer[:-1]], device=network.device)
    if network.config.is_encoder_decoder:
        output = network(ids[:, : len(prompt)], decoder_input_ids=ids[:, len(prompt) :])
    else:
        output = network(ids, logits_to_keep=len(answer))  # A long prompt's logits would take gigabytes.
    log_probs: Tensor = output.logits[0, -len(answer) :].float().log_softmax(1)
    return log_probs


def _reason(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
