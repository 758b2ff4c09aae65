"""Prints the decoding rate of transformers with accelerate's offloading, on random bf16 weights.

The arguments are the text of a config, the GPU's budget in bytes, and the number of tokens.
"""

import json
import sys
import time

import torch
from accelerate import dispatch_model, infer_auto_device_map
from transformers import AutoConfig, AutoModelForCausalLM


def main(config: str, budget: int, tokens: int) -> None:
    if not torch.cuda.is_available():
        sys.exit("torch has no CUDA device")
    shape = AutoConfig.for_model(**json.loads(config))
    model = AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).eval()
    places = infer_auto_device_map(
        model, max_memory={0: budget, "cpu": 1 << 50}, no_split_module_classes=["LlamaDecoderLayer"]
    )
    model = dispatch_model(model, places, main_device=0)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        prompt = torch.tensor([[1]], device=0)
        model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds(2)
    print(tokens / seconds(tokens))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
