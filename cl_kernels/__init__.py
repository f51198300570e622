"""The OpenCL 1.2 kernels, and the modules that select a device, build them and launch them."""

from cleanplate.cl_kernels import compat as compat  # must be the first importer of pyopencl
