"""The direction of imports."""

import ast
import importlib
import importlib.util
from graphlib import TopologicalSorter
from pathlib import Path

import tvm_norm_rule

ROOT = Path(tvm_norm_rule.__file__).parent
KERNEL = "compat ir analysis schedule codegen workarounds"
COMPILER = f"{KERNEL} rule modules writes frontend fuse verdicts lowering pipeline cuda"
PROFILER = "profile profile.run profile.report profile.models profile.compiling"
# Any part may import these.
SHARED = ("patching", "progress", "stored", "plan_file")
# What each part may import. The profiler's shared modules count as `profile`.
MAY_IMPORT = {
    "patching": "",
    "progress": "",
    "stored": "",
    "plan_file": "",
    "compat": "",
    "modules": "compat",
    "cuda": "workarounds",
    "standin": "",
    "ir": "compat",
    "analysis": "compat ir",
    "schedule": "compat ir",
    "codegen": "compat ir schedule workarounds writes",
    "workarounds": "compat ir analysis schedule codegen frontend cuda",
    "rule": KERNEL,
    "writes": "compat codegen",
    "frontend": "compat modules ir writes workarounds",
    "fuse": "compat modules ir analysis writes frontend workarounds",
    "verdicts": f"{KERNEL} rule fuse",
    "lowering": f"{KERNEL} rule fuse verdicts",
    "pipeline": COMPILER,
    "compiler": COMPILER,
    "decoder": "compat ir codegen writes frontend workarounds",
    "mlc": COMPILER,
    "profile": "",
    "profile.run": "profile cuda",
    "profile.report": "profile",
    "profile.models": f"{COMPILER} decoder mlc profile",
    "profile.compiling": f"{COMPILER} decoder profile profile.run profile.models",
    "benchmark": f"{COMPILER} {PROFILER}",
    "profile.tuning": "profile profile.report",
    "profile.formats": f"{PROFILER} benchmark",
    "profile.flow": f"{PROFILER} benchmark profile.tuning",
    "profile.cli": f"{PROFILER} benchmark profile.formats profile.flow profile.tuning",
    "kit": f"{COMPILER} decoder {PROFILER} benchmark profile.formats profile.cli profile.tuning",
}
ENTRY_POINTS = ("__init__.py", "profile/__init__.py", "profile/__main__.py")


def part_of(module):
    names = module.split(".")[1:]
    return next((p for n in (2, 1) if (p := ".".join(names[:n])) in MAY_IMPORT), None)


def imports_in(tree, module):
    """Yield the module that each `from` names, and the full names of what it imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            written = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(written, module.rpartition(".")[0])
            yield source, [f"{source}.{alias.name}" for alias in node.names]


def test_imports_go_one_way():
    wrong = []
    for path in ROOT.rglob("*.py"):
        if path.relative_to(ROOT).as_posix() in ENTRY_POINTS:
            continue
        module = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        allowed = {None, *SHARED, part_of(module), *MAY_IMPORT[part_of(module)].split()}
        for _, names in imports_in(ast.parse(path.read_text()), module):
            ours = [name for name in names if name.startswith("tvm_norm_rule.")]
            wrong += [(module, name) for name in ours if part_of(name) not in allowed]
    assert not wrong


def test_no_two_modules_import_each_other():
    """An import within a function or for a type checker counts. One of a package does not."""
    paths = [path for path in ROOT.rglob("*.py") if path.name != "__init__.py"]
    imports = {}
    for path in paths:
        module = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        tree = ast.parse(path.read_text())
        imports[module] = {
            name for source, names in imports_in(tree, module) for name in (source, *names)
        }
    assert set(TopologicalSorter(imports).static_order()) >= set(imports)  # or it raises


def test_the_package_imports_nothing_of_unittest():
    assert not [path for path in ROOT.rglob("*.py") if "unittest" in path.read_text()]
