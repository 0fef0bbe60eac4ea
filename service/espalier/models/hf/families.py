"""Where each family of the library keeps its weights, and so how it becomes a `Stack`.

The library's blocks are taken out of its network one by one, so that no more than one is ever held twice.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from espalier.models.hf.library import Transformer
from espalier.models.hf.linear import Activation, Linear, fastest_linear
from espalier.models.hf.stack import Attention, Block, FeedForward, Norm, Stack

_MakeLinear: TypeAlias = Callable[[Tensor, Tensor | None], Linear]

_TANH_GELU = Activation(partial(functional.gelu, approximate="tanh"), ("gelu", "tanh"))
_ACTIVATIONS = {  # By the library's names. It computes any other itself.
    "relu": Activation(torch.relu, ("relu", "")),
    "silu": Activation(functional.silu, ("swish", "")),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}


class EncoderDecoder(NamedTuple):
    encoder: Stack
    bridges: list[Linear]  # From the encoder's states to the keys and values of each block of the decoder.
    decoder: Stack
    scale: float  # Of the decoder's states.


def causal_stack(network: Transformer, positions: int) -> Stack:
    """For sequences of up to `positions` tokens."""
    config, body = network.config, network.base_model
    return _gpt2(body, config) if config.model_type == "gpt2" else _llama(body, config, positions)


def t5_stacks(network: Transformer, positions: int, make: _MakeLinear) -> EncoderDecoder:
    config, crossing = network.config, (block.layer[1].EncDecAttention for block in network.decoder.block)
    bridges = [_joined(make, attention.k, attention.v) for attention in crossing]
    encoder, decoder = (_t5(body, config, positions, make) for body in (network.encoder, network.decoder))
    scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
    return EncoderDecoder(encoder, bridges, decoder, scale)


def _gpt2(body: Any, config: Any) -> Stack:
    def norm(layer: Any) -> Norm:
        return Norm(layer.weight, layer.bias, layer.eps)

    def linear(layer: Any) -> Linear:
        return fastest_linear(layer.weight.T, layer.bias)

    blocks = []
    for block in _taken(body.h):
        own, mlp = block.attn, block.mlp
        attention = Attention(norm(block.ln_1), linear(own.c_attn), linear(own.c_proj), own.scaling)
        activation = _ACTIVATIONS.get(config.activation_function, Activation(mlp.act))
        feed_forward = FeedForward(norm(block.ln_2), linear(mlp.c_fc), activation, None, linear(mlp.c_proj))
        blocks.append(Block(attention, None, feed_forward))
    shape = config.n_head, config.n_head, config.n_embd // config.n_head
    return Stack(body.wte.weight, blocks, norm(body.ln_f), *shape, position_embeddings=body.wpe.weight)


def _llama(body: Any, config: Any, positions: int) -> Stack:
    """Mistral and Qwen too. An import refuses prompts that outgrow a sliding window."""
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    linear = partial(_joined, fastest_linear)
    width, blocks = body.layers[0].self_attn.head_dim, []
    for block in _taken(body.layers):
        own, mlp, head_norm = block.self_attn, block.mlp, None
        if hasattr(own, "q_norm"):
            weights = torch.stack([own.q_norm.weight] * heads + [own.k_norm.weight] * key_heads)
            head_norm = Norm(weights, None, own.q_norm.variance_epsilon)
        project, output = linear(own.q_proj, own.k_proj, own.v_proj), linear(own.o_proj)
        attention = Attention(_rms_norm(block.input_layernorm), project, output, own.scaling, head_norm)
        up, gated, down = map(linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        activation = _ACTIVATIONS.get(config.hidden_act, Activation(mlp.act_fn))
        feed_forward = FeedForward(_rms_norm(block.post_attention_layernorm), up, activation, gated, down)
        blocks.append(Block(attention, None, feed_forward))

    embeddings = body.embed_tokens.weight
    cosines, sines = body.rotary_emb(embeddings, torch.arange(positions, device=embeddings.device)[None])
    sines[..., : width // 2] *= -1
    rotations = torch.stack([cosines[0], sines[0]], 1)[:, :, None]
    return Stack(embeddings, blocks, _rms_norm(body.norm), heads, key_heads, width, rotations=rotations)


def _t5(body: Any, config: Any, positions: int, make: _MakeLinear) -> Stack:
    # That of one query, with `positions - 1` keys before it and as many after it.
    bias_of = body.block[0].layer[0].SelfAttention.compute_bias
    bias = bias_of(1, 2 * positions - 1, past_seen_tokens=positions - 1)[0, :, 0].contiguous()
    linear, blocks = partial(_joined, make), []
    for block in _taken(body.block):
        first, *crossing, last = block.layer
        own, mlp, cross_attention = first.SelfAttention, last.DenseReluDense, None
        attention = Attention(_rms_norm(first.layer_norm), linear(own.q, own.k, own.v), linear(own.o), 1.0)
        for layer in crossing:
            other = layer.EncDecAttention
            cross_attention = Attention(_rms_norm(layer.layer_norm), linear(other.q), linear(other.o), 1.0)
        up, gated = (linear(mlp.wi_0), linear(mlp.wi_1)) if config.is_gated_act else (linear(mlp.wi), None)
        activation = _ACTIVATIONS.get(config.dense_act_fn, Activation(mlp.act))
        feed_forward = FeedForward(_rms_norm(last.layer_norm), up, activation, gated, linear(mlp.wo))
        blocks.append(Block(attention, cross_attention, feed_forward))
    shape = config.num_heads, config.num_heads, config.d_kv
    return Stack(
        body.embed_tokens.weight, blocks, _rms_norm(body.final_layer_norm), *shape, distance_bias=bias
    )


def _taken(blocks: torch.nn.ModuleList) -> Iterator[Any]:
    while blocks:
        yield blocks.pop(0)


def _rms_norm(layer: Any) -> Norm:
    return Norm(layer.weight, None, layer.variance_epsilon)


def _joined(make: _MakeLinear, *layers: Any) -> Linear:
    """One layer whose outputs are those of `layers` in turn."""

    def join(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    bias = None if layers[0].bias is None else join([layer.bias for layer in layers])
    return make(join([layer.weight for layer in layers]), bias)
