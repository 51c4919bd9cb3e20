"""DAP (arXiv 2511.13306): a discrete-token planner that forecasts the BEV before each action."""
