"""Models, layers and CUDA emulation for the GPU tests."""
