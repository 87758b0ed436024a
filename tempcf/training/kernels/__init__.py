"""The SGD epoch and the kernels of the priors, for numba, Triton and torch."""
