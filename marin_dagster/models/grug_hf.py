"""GrugMoE in Marin's export format: its config keys and tensor names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from marin_dagster.core import UserError
from marin_dagster.models.grug import GrugMoeModel
from marin_dagster.models.grug_config import GrugMoe

_REQUIRED_KEYS = {
    "vocab_size": "vocab_size",
    "seq_len": "max_position_embeddings",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "experts": "num_experts",
    "active_experts": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "shared_width": "shared_expert_intermediate_size",
    "window": "sliding_window",
    "qk_mult": "qk_mult",
    "rope_base": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
# Any other value describes a different model, which would load and give wrong logits.
_FIXED_KEYS = {
    "tie_word_embeddings": False,
    "grugmoe_attention_mode": "production",
    "grugmoe_artifact_schema_version": 1,
    "rope_scaling": None,
}
_LAYER = "model.layers.{}."
_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "embedding_norm.gain": "model.embed_norm.weight",
    "embedding_norm.down": "model.embed_gated_norm.down_proj.weight",
    "embedding_norm.up": "model.embed_gated_norm.up_proj.weight",
    "layers.attention_norm.gain": _LAYER + "input_layernorm.weight",
    "layers.attention_norm.down": _LAYER + "attn_gated_norm.down_proj.weight",
    "layers.attention_norm.up": _LAYER + "attn_gated_norm.up_proj.weight",
    "layers.attention.query": _LAYER + "self_attn.q_proj.weight",
    "layers.attention.key": _LAYER + "self_attn.k_proj.weight",
    "layers.attention.value": _LAYER + "self_attn.v_proj.weight",
    "layers.attention.output": _LAYER + "self_attn.o_proj.weight",
    "layers.attention.head_gate": _LAYER + "self_attn.attn_gate.weight",
    "layers.mlp_norm.gain": _LAYER + "post_attention_layernorm.weight",
    "layers.mlp_norm.down": _LAYER + "mlp_gated_norm.down_proj.weight",
    "layers.mlp_norm.up": _LAYER + "mlp_gated_norm.up_proj.weight",
    "layers.experts.router": _LAYER + "mlp.router.weight",
    "layers.experts.router_bias": _LAYER + "mlp.router.bias",
    "layers.experts.gate": _LAYER + "mlp.experts.gate_proj.weight",
    "layers.experts.up": _LAYER + "mlp.experts.up_proj.weight",
    "layers.experts.down": _LAYER + "mlp.experts.down_proj.weight",
    "layers.shared.gate": _LAYER + "shared_expert.gate_proj.weight",
    "layers.shared.up": _LAYER + "shared_expert.up_proj.weight",
    "layers.shared.down": _LAYER + "shared_expert.down_proj.weight",
    "final_norm.gain": "model.norm.weight",
    "final_norm.down": "model.final_gated_norm.down_proj.weight",
    "final_norm.up": "model.final_gated_norm.up_proj.weight",
    "head": "lm_head.weight",
}


def describe(path: Path, settings: dict[str, Any]) -> tuple[GrugMoeModel, Callable[[str], list[str]]]:
    """The blank model, and the tensors that each of its weights is stacked from."""
    config = _config(path, settings)

    def sources(name: str) -> list[str]:
        return [_TENSORS[name].format(i) for i in range(config.layers if name.startswith("layers.") else 1)]

    return GrugMoeModel.blank(config), sources


def _config(path: Path, settings: dict[str, Any]) -> GrugMoe:
    rope = settings.get("rope_parameters")  # Where transformers 5 keeps the RoPE base.
    if isinstance(rope, dict):
        scaling = None if rope.get("rope_type", "default") == "default" else rope
        settings = {"rope_theta": rope.get("rope_theta"), **settings}
        settings["rope_scaling"] = settings.get("rope_scaling") or scaling
    if missing := [key for key in _REQUIRED_KEYS.values() if settings.get(key) is None]:
        raise UserError(f"{path} lacks {', '.join(missing)}. Add what the model was trained with.")
    for key, value in _FIXED_KEYS.items():
        if settings.get(key, value) != value:
            raise UserError(f"{path} has {key} = {settings[key]!r}. Only models with {key} = {value!r} can be loaded.")
    fields = {field: settings[key] for field, key in _REQUIRED_KEYS.items()}
    for field, key in (("pko", "disable_pko"), ("long_rope", "disable_long_rope")):
        disabled = settings.get(key, True)
        if not isinstance(disabled, bool):
            raise UserError(f"{path} has {key} = {disabled!r}. Set it to true or false.")
        fields[field] = not disabled
    try:
        return GrugMoe(**fields, init_std=settings.get("initializer_range"))
    except UserError as error:
        raise UserError(f"{path} describes an impossible model. {error}") from error
