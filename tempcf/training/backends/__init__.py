"""Array backends for training: numpy with numba, torch, and torch with Triton."""
