"""Tiny random checkpoints of every family, with awkward sizes and short windows."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

COMMON: dict[str, Any] = {
    "vocab_size": 307,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED: dict[str, Any] = {"intermediate_size": 172, "num_key_value_heads": 3}
EXPERTS: dict[str, Any] = {**GROUPED, "intermediate_size": 64, "num_experts_per_tok": 3}
LATENT: dict[str, Any] = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "intermediate_size": 172,
    "q_lora_rank": 40,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 12,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}


def rope(kind: str, **options: object) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **options}}


def yarn(mscale: float, of_all: float) -> dict[str, Any]:
    sizes = {"factor": 4.0, "original_max_position_embeddings": 128}
    return rope("yarn", mscale=mscale, mscale_all_dim=of_all, **sizes)


CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {**GROUPED, "tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {**GROUPED, "head_dim": 24, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-linear": ("llama", {**GROUPED, **rope("linear", factor=4.0)}),
    "llama-3": (
        "llama",
        {
            **GROUPED,
            **rope(
                "llama3",
                factor=8.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=64,
            ),
        },
    ),
    "llama-yarn": (
        "llama",
        {**GROUPED, **rope("yarn", factor=4.0, original_max_position_embeddings=128)},
    ),
    "mistral": ("mistral", {**GROUPED, "head_dim": 16, "sliding_window": 37}),
    "qwen2": ("qwen2", {**GROUPED, "num_key_value_heads": 2}),
    "qwen2-window": (
        "qwen2",
        {**GROUPED, "use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 40, "num_key_value_heads": 1}),
    "gemma3": (
        "gemma3_text",
        {
            **GROUPED,
            "num_hidden_layers": 7,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 29,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "phi3": ("phi3", {**GROUPED, "sliding_window": 45}),
    "phi3-longrope": (
        "phi3",
        {
            **GROUPED,
            "original_max_position_embeddings": 256,
            **rope(
                "longrope",
                partial_rotary_factor=0.75,
                short_factor=[1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
                long_factor=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
            ),
        },
    ),
    "granite": (
        "granite",
        {
            **GROUPED,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "attention_multiplier": 0.15,
            "logits_scaling": 1.5,
        },
    ),
    "granitemoe": (
        "granitemoe",
        {**EXPERTS, "num_local_experts": 7, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    "mixtral": ("mixtral", {**EXPERTS, "num_local_experts": 5}),
    "qwen3-moe": (
        "qwen3_moe",
        {**EXPERTS, "num_experts": 18, "moe_intermediate_size": 40, "norm_topk_prob": True},
    ),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        {**EXPERTS, "num_experts": 6, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    ),
    "deepseek-v2": (
        "deepseek_v2",
        {
            **LATENT,
            **yarn(0.707, 0.707),
            "topk_method": "group_limited_greedy",
            "routed_scaling_factor": 3.0,
        },
    ),
    "deepseek-v2-lite": ("deepseek_v2", {**LATENT, **yarn(0.707, 0.707), "q_lora_rank": None}),
    "deepseek-v3": ("deepseek_v3", {**LATENT, **yarn(1.0, 1.0)}),
    "deepseek-v3-halves": (
        "deepseek_v3",
        {
            **LATENT,
            **yarn(1.3, 0.6),
            "rope_interleave": False,
            "norm_topk_prob": False,
            # Rounding flips near ties between random experts, which cost more the more they weigh.
            "routed_scaling_factor": 0.7,
            "first_k_dense_replace": 0,
            "rms_norm_eps": 0.01,
        },
    ),
    "lfm2": (
        "lfm2",
        {
            **GROUPED,
            "num_hidden_layers": 4,
            "full_attn_idxs": [1],
            "conv_L_cache": 4,
            "block_multiple_of": 32,
        },
    ),
    "gpt-neox": ("gpt_neox", {"intermediate_size": 172}),
    "gpt-neox-serial": ("gpt_neox", {"intermediate_size": 160, "use_parallel_residual": False}),
    "gpt2": ("gpt2", {}),
    "gpt-neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 33}),
}
# Cases that are also checked in FP8, with the rows and columns in a block and any other options.
# `transformers` needs blocks that divide every matrix. With every expert in use, none can flip.
FP8: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "deepseek-v3-fp8": ("deepseek-v3", [2, 4], {"num_experts_per_tok": 12, "topk_group": 4}),
    "qwen3-fp8": ("qwen3", [4, 4], {}),
}


def values(index: int, shape: list[int], offset: float) -> torch.Tensor:
    """Weights from a formula that the Rust tests share, so that none need be stored."""
    mask, state = 2**32 - 1, torch.arange(math.prod(shape), dtype=torch.int64) + (index << 20)
    for _ in range(3):
        state = ((state ^ (state >> 15)) * 0x2C1B3C6D) & mask
    noise = (state >> 8).float() / 2**23 - 1
    size = 0.25 if len(shape) == 1 else 0.75 if shape[-1] < 8 else 0.125
    return (offset + size * noise).reshape(shape)


def build(name: str, folder: Path, **changes: object) -> list[tuple[str, list[int], float]]:
    """Saves case `name`, and returns each tensor's name, shape and mean."""
    model_type, options = CASES[name]
    config = AutoConfig.for_model(model_type, **{**COMMON, **options, **changes})
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    path = folder / "model.safetensors"
    saved = sorted(load_file(path).items())
    tensors = [(key, list(t.shape), float(bool((t == 1).all()))) for key, t in saved]
    weights = {key: values(at, shape, mean) for at, (key, shape, mean) in enumerate(tensors)}
    del saved
    save_file(weights, path, metadata={"format": "pt"})
    return tensors


def build_fp8(name: str, folder: Path) -> None:
    """Saves case `name` of `FP8`: the layers' projections in E4M3, with a scale for each block."""
    case, (height, width), changes = FP8[name]
    build(case, folder, **changes)
    path = folder / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for key in [key for key in weights if "_proj" in key]:
        rows, cols = weights[key].shape
        blocks = weights[key].reshape(rows // height, height, cols // width, width)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[key] = (blocks / scales).to(torch.float8_e4m3fn).reshape(rows, cols)
        weights[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(weights, path, metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [height, width],
    }
    (folder / "config.json").write_text(json.dumps(config))
