"""Builds a kernel with NVRTC, and launches its PTX through the driver's API."""

import ctypes

import torch
from cuda.bindings import driver, nvrtc


def ptx_of(source, *options):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    flags = [flag.encode() for flag in ("-arch=compute_100a", *options)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not status, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode().rstrip("\0")


def launch(ptx, *tensors, grid=1, threads=32, name="kernel"):
    status, module = driver.cuModuleLoadData(ptx.encode() + b"\0")
    assert not status, status
    _, function = driver.cuModuleGetFunction(module, name.encode())
    arguments = tuple(x.data_ptr() for x in tensors), (ctypes.c_void_p,) * len(tensors)
    stream = torch.cuda.current_stream().cuda_stream
    (status,) = driver.cuLaunchKernel(function, grid, 1, 1, threads, 1, 1, 0, stream, arguments, 0)
    assert not status, status
