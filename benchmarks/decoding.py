"""`plan` and `rollout`: our sampler against transformers' `generate`, on the same random weights."""

import copy

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.llama import as_llama
from benchmarks.timing import in_turn, result
from tokendrive.decode import UNKNOWN, Draw, generate
from tokendrive.experiment import load_experiment
from tokendrive.nn.transformer import TransformerConfig
from tokendrive.policy.weights import store_for_planning
from tokendrive.precision import inference
from tokendrive.sequence import Layout, Prefix, Slot, TokenModel
from tokendrive.train.stages import build_model


def plan(device, bf16):
    """Six samples of 128 tokens after a prompt of 1,424."""
    model = TokenModel(TransformerConfig(8, 512, 8, ffn_width=1408), Layout([Slot("control", 3000, 128)])).to(device)
    prefix = Prefix(torch.randn(1, 1424, 512, device=device), torch.arange(1424, device=device))
    return _compare(model, prefix, 0, 128, Draw((0.6,) * 6, top_p=0.98), bf16, repeats=3)


def rollout(device, bf16):
    """Imagining frames of `drivinggpt/paper` from four: one on a CPU, and two on a GPU."""
    model = build_model(load_experiment("drivinggpt/paper"), ("front",))
    frames, repeats = (2, 1) if device.type == "cuda" else (1, 1)
    end = model.given + frames * model.per_frame
    return _compare(model.backbone.to(device), None, model.given, end, Draw((1.0,), top_k=2000), bf16, repeats)


def _compare(model, prefix, given, end, draw, bf16, repeats):
    device, layout = model.head.device, model.layout
    model.eval().requires_grad_(False)
    llama = as_llama(model.transformer, model.table, model.head).to(torch.bfloat16 if bf16 else torch.float32)
    store_for_planning(model, bf16)
    tokens, seeds = torch.randint(128, (1, end), device=device), torch.zeros(1, dtype=torch.long, device=device)
    tokens[:, given:] = UNKNOWN
    prompt = model.sequence(prefix, model.embed(tokens[:, :given], slice(given)))[0].to(llama.dtype)
    masks = slot_masks(layout, device)[given:end]

    def ours(draw=draw):
        with inference(bf16, device):
            return generate(model, prefix, seeds, draw, tokens, given)

    def theirs(llama=llama, **more):
        return llama.generate(
            inputs_embeds=prompt,
            attention_mask=torch.ones(prompt.shape[:2], dtype=torch.long, device=device),
            logits_processor=[lambda drawn, scores: scores + masks[drawn.shape[1]]],
            do_sample=True,
            num_return_sequences=len(draw.temperatures),
            temperature=draw.temperatures[0],
            top_k=draw.top_k,
            top_p=draw.top_p,
            **{"max_new_tokens": end - given} | more,
        )

    # Each of our greedy tokens must be Llama's choice too, after the same tokens, or within rounding of it.
    greedy = ours(Draw())[0, :, given:] + model.offsets[given:end]
    inputs = torch.cat([prompt, llama.model.embed_tokens(greedy[:, :-1])], 1)
    with torch.no_grad():
        logits = llama(inputs_embeds=inputs, logits_to_keep=end - given).logits[0].float() + masks
    shortfall = (logits.amax(-1) - logits.gather(1, greedy.T)[:, 0]).max().item()
    assert shortfall < (0.06 if bf16 else 1e-4), f"our greedy token's logit is {shortfall} under Llama's best"

    # cuDNN's attention plans anew for each length of a growing cache, which makes `generate` several times slower.
    without_cudnn = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    works = {"ours": ours, "dynamic": without_cudnn(theirs)}
    static = copy.deepcopy(llama)  # on a GPU, `generate` compiles a model with a static cache
    works["static"] = lambda: theirs(static, cache_implementation="static")
    works["dynamic"](max_new_tokens=2)
    if device.type == "cuda":
        ours(), works["static"]()
    times = in_turn(works, repeats)
    if device.type == "cuda":
        compiled = result(times["ours"], times["static"])
        return result(times["ours"], times["dynamic"], tokens=end - given, against_static_cache_and_compile=compiled)
    return result(times["ours"], min(times["dynamic"], times["static"]), tokens=end - given, caches=times)


def slot_masks(layout, device):
    """For each place, 0 over its slot's vocabulary and minus infinity elsewhere."""
    masks = {name: torch.full((layout.vocabulary_size,), -torch.inf, device=device) for name in layout.vocabulary}
    for name, mask in masks.items():
        mask[layout.vocabulary[name]] = 0
    return torch.stack([masks[slot.name] for slot in layout.slot_at])
