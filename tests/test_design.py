"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import grimp
import pytest

import keyfold
from keyfold import defence
from keyfold.threats import THREATS

SOURCE = Path(keyfold.__file__).parent
TREES = {str(file.relative_to(SOURCE)): ast.parse(file.read_text()) for file in sorted(SOURCE.rglob("*.py"))}
KINDS = {kind.__name__ for kind in THREATS.values()}


def names_in(node):
    return {getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node)}


def branches_on_a_norm(tree):
    """Yield the lines that compare with a threat's name or class, or look one up in a table."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.Match | ast.Subscript):
            tested = [node]
        elif isinstance(node, ast.Dict):
            tested = list(filter(None, node.keys))
        elif isinstance(node, ast.Call) and names_in(node.func) & {"isinstance", "issubclass", "startswith"}:
            tested = node.args
        else:
            continue
        texts = {part.value for one in tested for part in ast.walk(one) if isinstance(part, ast.Constant)}
        if texts & THREATS.keys() or any(names_in(one) & KINDS for one in tested):
            yield node.lineno


@pytest.mark.parametrize(
    "code", ['threat.name == "l0"', 'name in ("l2", "x")', "isinstance(threat, L0)", '{"linf": 1}', "{kf.L2: 1}"]
)
def test_the_check_notices_a_branch_on_a_norm(code):
    assert list(branches_on_a_norm(ast.parse(code)))


def test_only_threats_and_the_suite_table_branch_on_a_norm():
    others = {name: tree for name, tree in TREES.items() if not name.startswith(("threats/", "evaluation/suites.py"))}
    assert [f"{name}:{line}" for name, tree in others.items() for line in branches_on_a_norm(tree)] == []


def test_the_core_the_attacks_and_the_audit_name_no_defence():
    blocks = {*defence.__all__, "ToneCurve", "ToneJumps"}
    words = re.compile(r"\b(tone|KDA|DAT|scrambl\w+)\b", re.IGNORECASE)
    for name, tree in TREES.items():
        if name.startswith(("core/", "attacks/", "evaluation/")):
            assert not names_in(tree) & (blocks - {"Identity"}), name
            assert not words.findall((SOURCE / name).read_text()), name
            checks = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and "isinstance" in names_in(node)]
            assert not any("Classifier" in names_in(node) for node in checks), name


def test_no_class_name_is_defined_twice():
    counts = Counter(node.name for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("keyfold", cache_dir=None)
    # The package root only names the public API, which it imports on use.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"keyfold"}}
    assert list(graphlib.TopologicalSorter(imports).static_order())
