"""NVIDIA GPUs: kernels become PTX, which the driver assembles, and a program becomes one graph launch."""
