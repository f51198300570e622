"""The OpenCL sources, each with a module of typed functions that enqueue its kernels."""
