"""Only a NotImplementedError of the kernel's own makes a case unsupported."""

import ctypes
import pathlib
import shutil
import subprocess
import sysconfig

import pytest
import torch
from support import LUCKY, run, statuses

from difftest.check.exceptions import is_out_of_memory, is_unsupported

X = torch.ones(2)


def declines():
    raise NotImplementedError("no")


@torch.library.custom_op("difftest_tests::declines", mutates_args=())
def declining_operator(x: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("no")


@torch.library.custom_op("difftest_tests::on_a_gpu", mutates_args=(), device_types="cuda")
def gpu_operator(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def hides_a_lack_of_memory():
    try:
        torch.empty(2**50, dtype=torch.uint8)
    except RuntimeError:
        raise NotImplementedError("too big") from None


def raised_by(function):
    with pytest.raises(NotImplementedError) as caught:
        function()
    return caught.value


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (declines, True),
        (lambda: declining_operator(X), True),
        (lambda: X & X, False),
        (lambda: X.bitwise_and(X), False),
        (lambda: torch.bitwise_and(X, X), False),
        (lambda: torch.ops.aten.bitwise_and(X, X), False),
        (lambda: torch.ops.aten.bitwise_and.Tensor(X, X), False),
        (lambda: gpu_operator(X), False),
        (lambda: torch.nn.Module()(X), False),
        (lambda: pathlib.WindowsPath(), False),
        (hides_a_lack_of_memory, False),
    ],
)
def test_who_raised_it_decides(function, expected):
    error = raised_by(function)
    assert is_unsupported(error) is expected
    assert is_out_of_memory(error) is (function is hides_a_lack_of_memory)


def test_a_compiled_extension_may_decline(project):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    (project / "ext.cpp").write_text(
        """#include <Python.h>
        static PyObject *fwd(PyObject *, PyObject *) { return PyErr_Format(PyExc_NotImplementedError, "no"); }
        static PyMethodDef methods[] = {{"fwd", fwd, METH_NOARGS}, {}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "ext", nullptr, -1, methods};
        extern "C" PyObject *create() { return PyModule_Create(&module); }"""
    )
    include = sysconfig.get_path("include")
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{include}", "ext.cpp", "-oext.so"], check=True)
    create = ctypes.PyDLL(project / "ext.so").create
    create.restype = ctypes.py_object
    extension = create()
    assert is_unsupported(raised_by(lambda: extension.fwd()))


def test_a_mistake_that_torch_reports_as_not_implemented_is_an_error(project):
    (project / "k.py").write_text("def attention(q, k, v):\n    return q.float() & q.float()")
    done = run("--case", LUCKY, "--impl=k.py:attention")
    assert (done.returncode, statuses()) == (1, {(LUCKY, "attention"): "error"})
