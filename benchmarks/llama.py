"""transformers' Llama with our weights: the baseline of the benchmarks, and the reference of the parity test."""

from transformers import LlamaConfig, LlamaForCausalLM


def as_llama(transformer, table, head):
    config = transformer.config
    kv_heads = config.kv_heads or config.heads
    llama = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(table),
            hidden_size=config.width,
            intermediate_size=config.ffn_width,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            num_key_value_heads=kv_heads,
            max_position_embeddings=1 << 15,
            rms_norm_eps=1e-6,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_base},
            bos_token_id=None,
            eos_token_id=None,
            attn_implementation="sdpa",
        )
    )
    weights = {"model.embed_tokens": table, "lm_head": head, "model.norm": transformer.norm.weight}
    kv_width = kv_heads * config.width // config.heads
    for depth, block in enumerate(transformer.blocks):
        q, k, v = block.qkv.weight.split([config.width, kv_width, kv_width])
        gate, up = block.ffn.gate_up.weight.chunk(2)
        layer = {
            "input_layernorm": block.attention_norm.weight,
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": block.out.weight,
            "post_attention_layernorm": block.ffn_norm.weight,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": block.ffn.down.weight,
        }
        weights |= {f"model.layers.{depth}.{name}": weight for name, weight in layer.items()}
    llama.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    return llama.to(table.device).eval()
