"""Tiny Hugging Face checkpoints with random weights, in each layout that is met in the field."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

VOCABULARY = 1500
CHAT = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant{{ '\n' }}"
INSTRUCTION = "Bought: {history}. Next?\n"

_SHAPE = {"vocab_size": VOCABULARY, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
_CAUSAL = {
    **_SHAPE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,  # Large enough that history and position matter.
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_T5 = {**_SHAPE, "d_model": 32, "d_ff": 48, "d_kv": 12, "num_heads": 3, "num_layers": 2}


@dataclass(frozen=True)
class Kind:
    config: transformers.PreTrainedConfig
    form: dict = field(default_factory=dict)  # Arguments of PromptFormat.
    lengths: tuple = (4,)  # Of SIDs.
    prefix: str = ""  # Of SID tokens.
    wrapping: str = "$A"  # The special tokens that the tokenizer adds.
    text: str = (
        "{history}"  # The whole prompt, spelled out here so that tests do not trust the import for it.
    )


KINDS = {
    "t5": Kind(transformers.T5Config(**_T5, decoder_start_token_id=0), wrapping="$A </s>"),
    "t5-gated": Kind(
        transformers.T5Config(
            **_T5 | {"d_model": 40, "d_kv": 36, "num_decoder_layers": 3, "relative_attention_num_buckets": 8},
            decoder_start_token_id=0,
            feed_forward_proj="gated-gelu",
            tie_word_embeddings=False,
        ),
        {"sid_begin": "<|begin|>", "sid_end": "<|end|>"},
        lengths=(2, 3),
        wrapping="$A </s>",
    ),
    "llama": Kind(
        transformers.LlamaConfig(**_CAUSAL, attention_bias=True, mlp_bias=True, rope_parameters=_YARN),
        {"template": INSTRUCTION, "separator": ", "},
        wrapping="<s> $A",
        text=INSTRUCTION,
    ),
    "mistral": Kind(
        transformers.MistralConfig(**_CAUSAL, sliding_window=200, hidden_act="relu2"), wrapping="<s> $A"
    ),
    "qwen2": Kind(
        transformers.Qwen2Config(**_CAUSAL),
        {"template": INSTRUCTION, "separator": ", ", "ending": "\n{eos}"},
        lengths=(3, 4),
        text=INSTRUCTION,
    ),
    "qwen3": Kind(
        transformers.Qwen3Config(**_CAUSAL, head_dim=16),
        {"template": "Seen {history}", "chat": True, "system": "Recommend", "ending": ""}
        | {"sid_begin": "<|begin|>", "sid_end": "<|end|>"},
        lengths=(3,),
        prefix="s_",
        text="<s>system\nRecommend</s>\n<s>user\nSeen {history}</s>\n<s>assistant\n<|begin|>",
    ),
    "gpt2": Kind(
        transformers.GPT2Config(
            **_SHAPE,
            n_embd=32,
            n_layer=2,
            n_head=4,
            n_positions=128,
            initializer_range=0.3,
            scale_attn_by_inverse_layer_idx=True,
        )
    ),
}


class Checkpoint:
    """A checkpoint in `folder/checkpoint`, and the SIDs of 40 items in `folder/sids.index.json`."""

    def __init__(self, name: str, folder: Path):
        self.kind, self.path, self.sids_path = KINDS[name], folder / "checkpoint", folder / "sids.index.json"
        self.sids = _sids(self.kind)
        # As published code does: only the tokens in use, in string order. And one for a later item.
        words = {token for sid in self.sids.values() for token in sid} | {f"<{self.kind.prefix}a_7>"}
        self.tokenizer = _tokenizer(self.kind.wrapping, sorted(words))
        self.tokenizer.save_pretrained(self.path)
        torch.manual_seed(0)
        network = self._family.from_config(self.kind.config).requires_grad_(False)
        for weights in network.parameters():
            if weights.ndim == 1:  # Norms start at 1 and biases at 0, which would hide a mix-up of them.
                weights += 0.2 * torch.randn_like(weights)
        network.save_pretrained(self.path)
        self.sids_path.write_text(json.dumps(self.sids))

    @property
    def _family(self):
        seq2seq = self.kind.config.is_encoder_decoder
        return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM

    @cached_property
    def network(self):
        return self._family.from_pretrained(self.path, attn_implementation="eager")

    @torch.inference_mode()
    def brute_force(self, history, sids=None, among=None):
        """Every item's score by the library's forward pass. `among` limits the softmax to those tokens."""
        form, sids = self.kind.form, sids or self.sids
        begin, end = form.get("sid_begin", ""), form.get("sid_end", "")
        seen = form.get("separator", "").join(begin + "".join(sids[id]) + end for id in history)
        prompt = self.tokenizer.encode(self.kind.text.format(history=seen)) or [self.tokenizer.bos_token_id]
        ending = form.get("ending", "{eos}").format(eos="</s>")
        answers = [
            self.tokenizer.encode("".join(sid) + ending, add_special_tokens=False) for sid in sids.values()
        ]
        longest = max(map(len, answers))
        padded = torch.tensor([answer + [0] * (longest - len(answer)) for answer in answers])
        prompts = torch.tensor([prompt] * len(answers))
        if self.kind.config.is_encoder_decoder:
            start = torch.tensor(
                [[0, *self.tokenizer.encode(begin, add_special_tokens=False)]] * len(answers)
            )
            logits = self.network(prompts, decoder_input_ids=torch.cat([start, padded], 1)).logits
        else:
            logits = self.network(torch.cat([prompts, padded], 1)).logits
        logits = logits[:, -longest - 1 : -1].double()
        log_z = logits[..., among or slice(None)].logsumexp(2)
        picked = logits.gather(2, padded[..., None])[..., 0] - log_z
        return {
            id: float(row[: len(answer)].sum()) for id, row, answer in zip(sids, picked, answers, strict=True)
        }


def _sids(kind):
    """Codes have gaps and include 0. Two items share a SID and, where lengths differ, one starts another."""
    generator = np.random.default_rng(0)
    codes = [generator.choice([0, 1, 2, 10], generator.choice(kind.lengths)).tolist() for _ in range(38)]
    longest = max(codes, key=len)
    codes += [codes[0], longest[: min(kind.lengths)]]
    return {
        f"item-{i}": [f"<{kind.prefix}{'abcd'[level]}_{code}>" for level, code in enumerate(sid)]
        for i, sid in enumerate(codes)
    }


def _tokenizer(wrapping, added):
    words = ["<pad>", "</s>", "<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġ."]
    # The one merge makes the prompt of an empty history differ from the others before the history's place.
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("Ġ", ".")])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        wrapping, special_tokens=[("</s>", 1), ("<s>", 2)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", bos_token="<s>", chat_template=CHAT
    )
    tokenizer.add_tokens(["<|begin|>", "<|end|>", *added])
    return tokenizer
