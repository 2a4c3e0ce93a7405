"""`python generate.py FOLDER INPUT...` writes the CUDA of each input into the folder.

It runs with the package of either commit, so it keeps to public names where it can.
"""

import json
import multiprocessing
import re
import sys
from functools import partial
from pathlib import Path

import tvm
from tvm import tirx

import tvm_norm_rule
from tvm_norm_rule.codegen import workspaces

# It gives long rows the launches that a model gets. Commits have it under either name.
split = getattr(workspaces, "with_split_rows", None) or workspaces.with_spread_rows

TYPES = r"bool|half\d?|float\d?|double\d?|u?(?:char|short|int|longlong)\d?|u?int\d+_t|_*nv_\w+"
DECLARATION = re.compile(rf"\b(?:{TYPES})\*? (?:__restrict__ )?(\w+)(?=\[| =|[;,)])")
HELPER = re.compile(r"^__forceinline__ __device__ void norm_rule_.*?^}\n", re.DOTALL | re.MULTILINE)
KERNEL = re.compile(r'^extern "C" __global__ [^\n]*{\n.*?^}\n', re.DOTALL | re.MULTILINE)


def with_numbered_variables(kernel):
    """Name each variable by the order of declaration, so that a renaming is no difference."""
    declared = dict.fromkeys(DECLARATION.findall(kernel))
    names = {name: f"v{number}" for number, name in enumerate(declared)}
    return re.sub(r"(?<![\w.])\w+", lambda word: names.get(word[0], word[0]), kernel)


def host_lines(stmt):
    """Return the tests and the grids by which the host launches the kernels."""
    if isinstance(stmt, tirx.For):
        return [f"launch {stmt.extent} blocks"]
    if isinstance(stmt, tirx.IfThenElse):
        otherwise = [] if stmt.else_case is None else ["else", *host_lines(stmt.else_case)]
        return [f"if {stmt.condition}", *host_lines(stmt.then_case), *otherwise]
    if isinstance(stmt, tirx.SeqStmt):
        return [line for each in stmt.seq for line in host_lines(each)]
    return host_lines(stmt.block.body) if hasattr(stmt, "block") else []


def text_of_function(func, target):
    """Return the launches and the CUDA of a scheduled function, without TVM's own preamble."""
    mod = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
    source = tvm.tirx.build(mod, target).imports[0].inspect_source("cuda")
    checks = [
        f"{key}: {func.attrs.get(f'tvm_norm_rule.{key}')}" for key in ("alignment", "distinct")
    ]
    comments = [f"// {line}\n" for line in (*checks, *host_lines(func.body))]
    kernels = map(with_numbered_variables, KERNEL.findall(source))
    return "".join([*comments, *sorted(HELPER.findall(source)), *kernels])


def text_of(program, arch, candidates, dependent_launch):
    cuda = {"kind": "cuda", "arch": arch, "max_shared_memory_per_block": 49152}
    target = tvm.target.Target(cuda, host="llvm")
    if isinstance(program, tirx.PrimFunc):
        rule = tvm_norm_rule.NormRule(dependent_launch=dependent_launch)
        schedules = rule.apply(program, target, True) or []
        chosen = schedules if candidates else schedules[:1]
        return "".join(text_of_function(split(each.mod["main"]), target) for each in chosen)

    lowered = tvm_norm_rule.get_pipeline(target, dependent_launch=dependent_launch)(program)
    text = ""
    for name, func in sorted(lowered.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(func, tirx.PrimFunc) and func.attrs.get("tirx.is_scheduled"):
            text += f"// function {name.name_hint}\n"
            text += text_of_function(func, target) if tvm_norm_rule.explain(func, target) else ""
    return text


def write(folder, path):
    # Where there is a driver, TVM would compile each kernel as it builds. Only the source counts.
    tvm.register_global_func("tvm_callback_cuda_compile", lambda _: bytearray(1), override=True)
    given = json.loads(path.read_text())
    program = tvm.ir.load_json(given.pop("program"))
    (folder / path.name).write_text(text_of(program, **given))


if __name__ == "__main__":
    results, *paths = map(Path, sys.argv[1:])
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(partial(write, results), paths, chunksize=1)
