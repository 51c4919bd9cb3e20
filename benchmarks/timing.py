"""Timing two ways of doing one job, in turn, and measuring their working memory."""

import platform
import re
import statistics
import time
from itertools import accumulate
from pathlib import Path

import torch


def seconds(work):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turn(works, repeats):
    """Each named work's median time. They alternate, so that a busy moment slows all of them."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(repeats)]
    return {name: statistics.median(turn[name] for turn in times) for name in works}


def result(ours, baseline, unit="s", **more):
    return {
        "ours": ours,
        "baseline": baseline,
        "ratio": ours / baseline if "/s" in unit else baseline / ours,
        "unit": unit,
        **more,
    }


def working_megabytes(work, device):
    """The peak of the tensors that `work` allocates, so without weights and inputs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 1e6


def hardware(device):
    cpuinfo = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": f"{cpu[1] if cpu else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": torch.__version__,
    }
