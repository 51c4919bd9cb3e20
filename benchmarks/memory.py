"""`compress` and `stream`: `compact_va/paper` against its dense 5 s variant, on the same random weights."""

import itertools

import numpy as np
import torch

from benchmarks.timing import in_turn, result, seconds, working_megabytes
from tokendrive.decode import UNKNOWN, Draw, generate
from tokendrive.experiment import load_experiment
from tokendrive.policy.policy import Policy, to_device
from tokendrive.policy.weights import store_for_planning
from tokendrive.precision import inference
from tokendrive.train.stages import build_model
from tokendrive_data.batches import collate
from tokendrive_data.window import Window, past_poses

CAMERAS = ("left", "right")


def _policies(device, bf16):
    policies = {}
    for variant in ("discrete", "dense"):
        config = load_experiment("compact_va/paper", [f"model.variant={variant}", "model.encoder.cache_mb=0"])
        model = build_model(config, CAMERAS).eval().requires_grad_(False).to(device)
        if policies:
            model.load_state_dict(policies["discrete"].model.state_dict(), strict=False)
        store_for_planning(model, bf16)
        policies[variant] = Policy(model, device, bf16)
    return policies["discrete"], policies["dense"]


def _frames(tick):
    return np.random.default_rng(tick).integers(0, 256, (2, 280, 448, 3), np.uint8)


def _pose(tick):
    return np.array([2.0 * tick + 0.01 * tick**2, 0, 0])


def _window(policy, now):
    poses = np.array([_pose(tick) for tick in range(now + 1)])
    frames = np.stack([_frames(tick) for tick in range(now - 19, now + 1)])
    return Window(past_poses(np.arange(now + 1) * 0.25, poses, policy.spec), frames)


def compress(device, bf16):
    """From image features to the first token, cold."""
    ours, dense = _policies(device, bf16)
    windows = {policy: _window(policy, 21) for policy in (ours, dense)}
    features = torch.randn(1, 20, 2, 160, ours.model.config.backbone.width, device=device)

    def first_token(policy, prompt_tokens):
        model, batch = policy.model, to_device(collate([windows[policy]]), device)

        def work():
            with inference(bf16, device):
                memory = model.memory.remember(features, batch)
                prompt = model.prompt(memory, model.intent and model.intent.infer(memory.tokens)[0], batch)
                assert len(memory.positions) == prompt_tokens
                return generate(
                    model.backbone, prompt, batch["seed"], Draw(), torch.full((1, 1), UNKNOWN, device=device)
                )

        return work

    works = {"ours": first_token(ours, 1424), "dense": first_token(dense, 6400)}
    memory = [working_megabytes(work, device) for work in works.values()]
    whole = {policy: lambda policy=policy: policy.plan(windows[policy]) for policy in (ours, dense)}
    gpu = device.type == "cuda"
    if gpu:
        in_turn(works | whole, 2)
    return result(
        *in_turn(works, 20 if gpu else 1).values(),
        working_memory=result(*memory, "MB"),
        images_to_plan=result(*in_turn(whole, 20 if gpu else 1).values()),
    )


def stream(device, bf16):
    """One tick from images to a plan with six samples, against a cold dense plan."""
    ours, dense = _policies(device, bf16)
    gpu, frames = device.type == "cuda", [dict(zip(CAMERAS, _frames(tick), strict=True)) for tick in range(30)]

    def ticking(policy):
        """A stream that has planned once on a full history."""
        stream, clock = policy.stream(), itertools.count(21)
        for tick in range(21):
            stream.observe(tick * 0.25, frames[tick], _pose(tick))

        def work():
            tick = next(clock)
            return stream.tick(tick * 0.25, frames[tick % 30], _pose(tick), samples=6)

        work()
        return work

    tick, dense_tick, cold = ticking(ours), ticking(dense), _window(dense, 22)
    memories = []
    hook = ours.model.memory.register_forward_hook(lambda module, args, memory: memories.append(memory.tokens))
    tick(), ours.plan(_window(ours, 22), samples=6)
    hook.remove()
    assert torch.dist(*memories) < memories[0].norm() * (0.02 if bf16 else 1e-4), "the stream's memory is not the same"

    works = {"ours": tick, "cold": lambda: dense.plan(cold, samples=6), "cached": dense_tick}
    if gpu:
        in_turn(works, 3)
    times = in_turn(works, 20 if gpu else 1)
    more = {"p99_s": float(np.percentile([seconds(tick) for _ in range(300)], 99))} if gpu else {}
    return result(times["ours"], times["cold"], against_cached_features=result(times["ours"], times["cached"]), **more)
