"""The front end for code that nvcc or NVRTC has built."""
