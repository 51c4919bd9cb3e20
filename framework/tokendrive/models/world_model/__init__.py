"""The world-model planner, of which DrivingGPT and DAP are two layouts."""
