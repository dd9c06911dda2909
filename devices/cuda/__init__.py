"""The CUDA back end, on CuPy. No other part of Anabranch imports CuPy."""

from anabranch.devices.cuda.backend import CudaBackend

BACKEND = CudaBackend()
