"""Any GPU, through WGSL and `wgpu`, which reaches Vulkan, Metal and Direct3D."""
