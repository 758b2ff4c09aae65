"""The accuracy gates, and block rounding written from the formats' definitions."""

from dataclasses import dataclass

import torch

# The largest mean KL divergence and the least top-1 agreement.
GATES = {False: (0.0005, 0.99), True: (0.005, 0.97)}
TIE = 0.05


@dataclass
class Accuracy:
    kl: float
    top1: float
    perplexity_delta: float

    def passes(self, blocks: bool) -> bool:
        kl, top1 = GATES[blocks]
        return self.kl <= kl and self.top1 >= top1 and abs(self.perplexity_delta) <= 0.01

    def __str__(self) -> str:
        return f"KL {self.kl:.6f}, top-1 {self.top1:.1%}, perplexity {self.perplexity_delta:+.2%}"


def accuracy(expected: torch.Tensor, found: torch.Tensor, ids: list[int]) -> Accuracy:
    p, q = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    best, second = expected.topk(2).values.unbind(-1)
    agrees = (expected.argmax(-1) == found.argmax(-1))[best - second > TIE]
    surprise = (p - q)[torch.arange(len(ids) - 1), ids[1:]]
    kl = (p.exp() * (p - q)).sum(-1)
    return Accuracy(float(kl.mean()), float(agrees.double().mean()), float(surprise.mean().expm1()))


def rounded(weight: torch.Tensor, dtype: str) -> torch.Tensor:
    """`weight` after a round trip through q8_0 or q4_0, in blocks along its last dimension."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[-1] % 32))
    blocks = padded.reshape(-1, 32)
    peak = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    scale = peak.abs() / 127 if dtype == "q8_0" else peak / -8
    steps = blocks * torch.where(scale == 0, 0, 1 / scale)
    if dtype == "q8_0":
        levels = (steps.sign() * (steps.double().abs() + 0.5).floor()).float()
    else:
        levels = (steps + 8.5).floor().clamp(max=15) - 8
    return (levels * scale.half().float()).reshape(padded.shape)[..., : weight.shape[-1]]


def round_layers(model: torch.nn.Module, dtype: str) -> None:
    """Rounds the matrices that `--dtype` does."""
    kept = ("embed", "wte", "wpe", "lm_head", "router", "mlp.gate.", "conv.conv")
    for name, weight in model.named_parameters():
        if weight.dim() < 2 or any(part in name for part in kept):
            continue
        if model.config.model_type == "gpt2":
            weight.data = rounded(weight.data.T, dtype).T.contiguous()
        elif "kv_b_proj" in name:
            # Each head's keys are multiplied from the other side, so their blocks run down.
            heads = weight.data.reshape(model.config.num_attention_heads, -1, weight.shape[-1])
            keys, values = heads.split([model.config.qk_nope_head_dim, model.config.v_head_dim], 1)
            heads = torch.cat([rounded(keys.mT, dtype).mT, rounded(values, dtype)], 1)
            weight.data = heads.reshape(weight.shape)
        else:
            weight.data = rounded(weight.data, dtype)
