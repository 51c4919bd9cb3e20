"""The generated world: seeded junctions in which the right action depends on what happened seconds ago."""

from tokendrive_data.world.clips import WorldOptions, generate

__all__ = ["WorldOptions", "generate"]
