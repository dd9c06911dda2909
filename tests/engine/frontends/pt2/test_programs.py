"""Archives give what PyTorch gave, and refuse the inputs that they were not exported for."""

import json
from functools import partial

import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.pt2.samples import (
    FOLDER,
    assert_answers,
    assert_same,
    calls_of,
    edited,
    entries_of,
    path_of,
    zipped,
)

NAMES = sorted(path.stem for path in FOLDER.glob("*.pt2") if not path.stem.startswith("custom"))
WRITING_INPUTS = ["writes", "writes.core"]


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in WRITING_INPUTS])
def test_consecutive_calls_match_pytorch(engine, name, device, optimize):
    assert_answers(engine.compile(ab.load(path_of(name)), device=device, optimize=optimize), name)


@pytest.mark.parametrize("name", NAMES)
def test_the_interpreter_matches_pytorch(name):
    call = calls_of(name)[0]
    result = ab.interpret(ab.load(path_of(name)), *call["args"], **call["kwargs"])
    assert_same(result, call["result"])


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("name", WRITING_INPUTS)
def test_writes_reach_the_callers_inputs(engine, name, device):
    program = engine.compile(ab.load(path_of(name)), device=device)
    for call in calls_of(name):
        args = ab.to_device(call["args"], device)
        assert_same(ab.to_host(program(*args)), call["result"])
        assert_same(ab.to_host(args), call["args_after"])


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("name", ["counter", "counter.core"])
def test_runs_that_change_a_buffer_take_turns(engine, name, device):
    program = engine.compile(ab.load(path_of(name)), device=device)
    results = ab.to_host(ab.wait_all([program.submit(ones(3)) for _ in range(30)]))
    assert [(steps, before[0], after[0]) for steps, before, after in results] == [
        (n + 1, n, n + 1) for n in range(30)
    ]


@pytest.mark.parametrize("name", ["counter", "shared_buffers"])
def test_each_program_has_its_own_state(engine, name):
    graph = ab.load(path_of(name))
    assert_answers(engine.compile(graph), name)
    assert_answers(engine.compile(graph), name)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("layers", [ones(9, 4)], "axis 0 is 9, but expected from 1 to 8"),
        ("layers", [ones(0, 4)], "axis 0 is 0"),
        ("layers", [ones(2, 5)], "axis 1 must have the size 4"),
        ("derived_sizes", [ones(2), ones(3), ones(4)], "expected from 3 to 20"),
        ("derived_sizes", [ones(4), ones(4), ones(8)], "input 'y'"),
        ("derived_sizes", [ones(4), ones(5), ones(9)], "input 'z'"),
        ("guarded", [ones(10), {"y": ones(2)}], r"x.shape\[0\] % 3 == 0: expected 0, got 1"),
        ("guarded", [ones(9), {"y": ones(9)}], r"x.shape\[0\] > extra\['y'\].shape\[0\]"),
        ("starred", [(ones(7), ones(1)), ones(1), ones(9)], r"bounds.low.shape\[0\] % 3"),
        ("starred", [(ones(6), ones(1)), ones(1), ones(10)], r"rest\[1\].shape\[0\] % 3"),
        ("strict", [(ones(5), ones(12))], "round"),
        ("automatic_sizes", [ones(2, 3), 1.5], "expected int"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_inputs_outside_the_ranges_and_guards_are_refused(engine, name, args, message, device):
    program = engine.compile(ab.load(path_of(name)), device=device)
    with pytest.raises(ab.InputError, match=message):
        program(*args)


def with_guard(guard):
    return edited("automatic_sizes", lambda program: program.update(guards_code=[guard]))


@pytest.mark.parametrize(
    "guard",
    [
        "N % 2 == 0 and not N > 6",
        "N < 3 or -N // 3 == -2",
        "2 ** N == 16",
        "min(N, 100, 200) == abs(1 - N) + 1 - N % 2",
        "math.floor(N / 2.5) != 2",
        "(N if N < 5 else math.inf) <= 10",
        "math.trunc(math.log2(N + 3)) == 2",
        "L['count'] == N - 1",
        "L['options']['count'] + 1 == N",
    ],
)
def test_a_guard_is_checked_as_python_would(engine, guard):
    guard = guard.replace("N", "L['x'].size()[0]")
    program = engine.compile(ab.load(with_guard(guard)))
    assert program(ones(4, 3), 3).shape == (4, 2)
    with pytest.raises(ab.InputError, match="exported for inputs with"):
        program(ones(7 if "floor" not in guard else 5, 3), 3)


def test_guards_that_the_input_types_imply_cost_no_nodes():
    guard = "L['x'].size()[0] == L['x'].size()[0]"
    assert "prim.Guard" not in [node.target for node in ab.load(with_guard(guard)).nodes]


def test_a_failed_runtime_assertion_is_an_error(engine):
    program = engine.compile(ab.load(path_of("data_dependent")))
    with pytest.raises(Exception, match="u1 <= 6"):
        program(ones(6), np.array(7))


def test_a_constant_input_may_be_omitted_but_not_changed(engine):
    (call,) = calls_of("nested")
    items, bounds, *_ = call["args"]
    run = partial(engine.compile(ab.load(path_of("nested"))), items, table=call["kwargs"]["table"])
    assert_same(run(bounds=bounds), call["result"])
    with pytest.raises(ab.InputError, match=r"'scale' is fixed: expected 2\.5, got 3\.0"):
        run(bounds, 3.0)


def test_nodes_know_their_layer_and_line():
    nodes = [node for node in ab.load(path_of("layers")).nodes if node.origin]
    assert [node.scope for node in nodes] == ["block.0", "block.1", "block.2", "head"]
    assert str(nodes[0].origin).startswith("torch/nn/modules/linear.py:")
    nodes = [node for node in ab.load(path_of("wrappers")).nodes if node.origin]
    assert str(nodes[0].origin).startswith("tools/small_models.py:")  # The model's own line wins.


def test_an_archive_exported_on_cuda_runs_anywhere(engine):
    on_cpu, on_cuda = b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0'
    for name in ("data_dependent", "writes.core", "layers"):
        entries = entries_of(name)
        moved = {entry: data.replace(on_cpu, on_cuda) for entry, data in entries.items()}
        assert moved != entries
        assert_answers(engine.compile(ab.load(zipped(moved))), name)


def test_older_and_newer_minor_schemas_load(engine):
    def age(program):
        del program["guards_code"], program["graph_module"]["treespec_namedtuple_fields"]
        for node in program["graph_module"]["graph"]["nodes"]:
            del node["name"], node["is_hop_single_tensor_return"]
            for argument in node["inputs"]:
                del argument["kind"]

    def extend(program):
        program["schema_version"]["minor"] += 50
        for part in (program, *program["graph_module"]["graph"]["nodes"]):
            part["added_later"] = {"anything": [1]}

    for edit in (age, extend):
        assert_answers(engine.compile(ab.load(edited("layers", edit))), "layers")


@pytest.mark.parametrize(
    ("kind", "context", "expected"),
    [
        ("transformers.modeling_outputs.Output", '["b", "a"]', ["b", "a"]),
        ("collections.defaultdict", {"dict_context": ["b", "a"]}, ["b", "a"]),
        ("builtins.dict", '[[1, 2], {"__enum__": true, "name": "RED"}]', [(1, 2), "RED"]),
        ("torch.return_types.max", "null", None),
        ("my.Class", "its own format", None),
    ],
)
def test_a_foreign_class_is_a_dict_if_its_fields_are_named(kind, context, expected):
    def rename(program):
        call = program["graph_module"]["module_call_graph"][0]["signature"]
        version, tree = json.loads(call["out_spec"])
        call["out_spec"] = json.dumps([version, tree | {"type": kind, "context": context}])

    (call,) = calls_of("wrappers")
    result = ab.interpret(ab.load(edited("wrappers", rename)), *call["args"])
    named = expected and dict(zip(expected, call["result"], strict=True))
    assert_same(result, named or call["result"])


def test_the_committed_archives_name_no_local_folder():
    for path in FOLDER.glob("*.pt2"):
        assert b'File \\"/' not in b"".join(entries_of(path.stem).values())
