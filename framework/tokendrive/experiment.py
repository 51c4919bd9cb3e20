"""Reading an experiment from its YAML files and overrides."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import yaml

from tokendrive.config import Experiment, require
from tokendrive.models import planner_class
from tokendrive.settings import Layer, flatten, merge, parse_overrides, read_yaml
from tokendrive.shipped import find_yaml


def _layers(file: Path, seen: tuple[Path, ...] = ()) -> list[Layer]:
    """A file's `base` comes before it."""
    require(file.resolve() not in seen, f"{file} is its own base")
    values = dict(flatten(read_yaml(file)))
    if seen and values.get("provenance.data_hash"):  # an experiment based on a run is not that run
        values.pop("run.dir", None)
    base = values.pop("base", None)
    below = _layers(find_yaml(str(base), beside=file.parent), (*seen, file.resolve())) if base else []
    return [*below, (str(file), values)]


def load_experiment(name: str | Path, overrides: Iterable[str] = (), *extra: Layer) -> Experiment:
    """A shipped experiment or a YAML file, then the `extra` layers, then the overrides."""
    file = find_yaml(str(name))
    kind = ""
    layers: list[Layer] = []
    for where, values in [*_layers(file), *extra, parse_overrides(overrides)]:
        values = dict(flatten(values))
        if kind and values.get("model.kind", kind) != kind:  # another model has other settings and stages
            layers = [
                (w, {k: v for k, v in old.items() if not k.startswith(("model.", "stages"))}) for w, old in layers
            ]
        kind = str(values.get("model.kind", kind))
        layers.append((where, values))
    require(kind, f"{file} sets no model.kind. Start from a shipped experiment with `base: compact_va/small`.")
    planner = planner_class(kind)
    config = merge(Experiment(model=planner.Config(), stages=list(planner.stages)), *layers)
    planner.check_stages(config.model, config.stages)
    if config.data.path and "://" not in config.data.path:
        config.data.path = str(Path(config.data.path).expanduser().absolute())
    if config.run.shared_dir:
        config.run.shared_dir = str(Path(config.run.shared_dir).expanduser().absolute())
    default = file.stem if Path(name).is_file() else str(name).replace("/", "-")
    config.run.dir = str(Path(config.run.dir or f"runs/{default}").expanduser().absolute())
    return config


def as_yaml(config: Experiment) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
