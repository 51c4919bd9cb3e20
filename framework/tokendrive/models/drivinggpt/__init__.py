"""DrivingGPT (arXiv 2412.18607): images and actions as one language."""
