"""Runs in an environment with torch: saves small random models, with the logits that transformers gives."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 80,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}

for name, (model_type, settings) in json.loads(sys.argv[2]).items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    )
    with torch.no_grad():
        for weight_name, weight in model.named_parameters():
            weight.normal_(float("norm" in weight_name), 0.2)
        ids = torch.randint(80, (2, 50))
        logits = model.eval()(ids).logits
    model.save_pretrained(folder := Path(sys.argv[1]) / name)
    np.savez(folder / "expected.npz", ids=ids.numpy(), logits=logits.numpy(), parameters=model.num_parameters())
