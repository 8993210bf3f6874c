"""The compiled code. Kernels allocate nothing and hold no lock, so threads can run them side by side."""
