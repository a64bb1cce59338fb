"""The warp-specialized implicit GEMM that the dense and few-channel weight gradients share (Hopper only)."""
