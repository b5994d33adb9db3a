"""Checks that the undocumented names of Triton's that we use are still where they were."""

import ast
import inspect
import re
import textwrap
from importlib.resources import files
from pkgutil import resolve_name

import pytest
import triton

USERS = "bconv_kernels/triton_internals.py or tests/kernels/compile/support.py"
MOVED = f"has changed in Triton {triton.__version__}; adapt {USERS}"


def source(name):
    try:
        return textwrap.dedent(inspect.getsource(resolve_name(name)))
    except (AttributeError, ImportError):
        pytest.fail(f"{name} {MOVED}")


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("triton.runtime.jit:JITFunction.__init__", ["self.params =", "self.arg_names ="]),
        ("triton.runtime.jit:JITCallable.__init__", ["self.fn =", "self.signature ="]),
        ("triton.runtime.jit:JITFunction._pack_args", ["kwargs, bound_args, specialization, opt"]),
        ("triton.runtime.jit:create_function_from_signature", ["(sig, kparams, backend)"]),
        ("triton.runtime.jit:KernelInterface", ["def warmup("]),
        ("triton.runtime.interpreter:InterpretedFunction", ["self.fn =", "self.arg_names ="]),
        (
            "triton.compiler:CompiledKernel",
            ["def run(", "self.src =", "self.asm =", "launcher_cls("],
        ),
        ("triton.compiler:ASTSource.__init__", ["fn, signature, constexprs=None, attrs=None"]),
        ("triton.backends.driver:GPUDriver", ["self.get_current_stream ="]),
        ("triton:AsyncCompileMode.__init__", ["ignore_errors"]),
        ("triton:FutureKernel.__init__", ["self.kernel ="]),
    ],
)
def test_a_name_is_where_it_was(name, parts):
    text = source(name)
    for part in parts:
        assert part in text, f"{name} lacks {part!r}: it {MOVED}"


def test_a_compiled_kernel_is_started_as_triton_starts_it():
    tree = ast.parse(source("triton.runtime.jit:JITFunction.run"))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    found = [[*map(ast.unparse, c.args)] for c in calls if ast.unparse(c.func) == "kernel.run"]
    grid, handles = ["grid_0", "grid_1", "grid_2"], ["kernel.function", "kernel.packed_metadata"]
    hooks = [f"knobs.runtime.launch_{when}_hook" for when in ("enter", "exit")]
    expected = [*grid, "stream", *handles, "launch_metadata", *hooks, "*bound_args.values()"]
    assert found == [expected], f"the call of a compiled kernel {MOVED}"


def test_no_other_module_uses_them():
    private = re.compile(
        r"triton\.(?!language\b|jit\b)\w|tl\.core|_semantic|kernel\.(fn|arg_names)\b"
    )
    for file in files("bconv_kernels").iterdir():
        if file.name.endswith(".py") and file.name != "triton_internals.py":
            assert not private.search(file.read_text(encoding="utf-8")), file.name
