from typing import Annotated

import torch
import typer

from benchmarks import decoding, loading, memory, presets, training
from benchmarks.timing import hardware
from tokendrive.cli.common import AsJson, print_json, print_table
from tokendrive.precision import pick_device, uses_bf16
from tokendrive_data.progress import say

WORKS = (
    decoding.plan,
    decoding.rollout,
    memory.compress,
    memory.stream,
    training.train,
    loading.loader,
    presets.presets,
)
BENCHMARKS = {work.__name__: work for work in WORKS}


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(BENCHMARKS)}. By default all.")] = None,
    as_json: AsJson = False,
    accelerator: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
):
    """Run ours and the baseline in turn, check that they agree, and give how many times better ours is."""
    if unknown := set(names or ()) - set(BENCHMARKS):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(BENCHMARKS)}")
    device = pick_device(accelerator)
    bf16 = uses_bf16("auto", device)
    if device.type == "cpu":
        if "presets" in (names or ()):
            raise typer.BadParameter("presets needs a GPU")
        names = names or [name for name in BENCHMARKS if name != "presets"]
    machine, results = hardware(device) | {"precision": "bf16" if bf16 else "float32"}, {}
    for name in names or BENCHMARKS:
        torch.manual_seed(0)
        results[name] = BENCHMARKS[name](device, bf16)
        say(f"{name}: {results[name]}")
    if as_json:
        return print_json(results | {"hardware": machine})
    if runs := results.pop("presets", None):
        print_table(["preset", *next(iter(runs.values()))], [[name, *run.values()] for name, run in runs.items()])
    rows = dict(results)
    for name, row in results.items():
        rows |= {f"{name}: {key}": part for key, part in row.items() if isinstance(part, dict) and "ratio" in part}
    columns = ("ours", "baseline", "unit", "ratio")
    print_table(["benchmark", *columns], [[name, *map(rows[name].get, columns)] for name in sorted(rows)])
    print(machine)


typer.run(main)
