import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import Example, TensorType
from tests.engine.frontends.pt2.samples import assert_answers, path_of


@pytest.fixture(autouse=True)
def _forget_registrations():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)


def graph_of(build):
    graph = ab.Graph()
    graph.output(build(graph, graph.input("x")))
    return graph


@pytest.mark.parametrize("name", ["custom", "custom.core"])
def test_one_message_names_every_missing_operator_its_layers_and_the_remedy(engine, name):
    with pytest.raises(ab.GraphError) as caught:
        engine.compile(ab.load(path_of(name)))
    message = str(caught.value)
    assert "torch.ops.small_models.shift.default, in first, second\n" in message
    assert "torch.ops.small_models.double_.default, in tools/small_models.py" in message
    assert '@ab.register_op("torch.ops.small_models.shift.default")' in message
    assert "def kernel(xp, x, by=...)" in message


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("name", ["custom", "custom.core"])
def test_registered_operators_complete_an_archive_that_is_already_loaded(engine, name, device):
    graph = ab.load(path_of(name))
    ab.register_op("torch.ops.small_models.shift.default", lambda xp, x, *, by=1.0: xp.add(x, by))

    @ab.register_op("torch.ops.small_models.double_.default", writes="x")
    def double(xp, x):
        x *= 2

    assert_answers(engine.compile(graph, device=device), name)


@pytest.mark.parametrize("registered_first", [True, False])
def test_an_operator_behind_an_effect_token_runs(engine, registered_first):
    check, checked = "torch.ops.aten._linalg_check_errors.default", []

    def register():
        @ab.register_op("torch.ops.aten.linalg_inv_ex.default", replace=True)
        def invert(xp, A):
            return xp.linalg.inv(A), xp.zeros((), np.int32)

        @ab.register_op(check, effects=True, replace=True)
        def note(xp, info, api_name, *, is_matrix):
            checked.append((int(info), api_name, is_matrix))

    REGISTRY.pop(check, None)
    if registered_first:
        register()
    graph = ab.load(path_of("custom_inverse.core"))
    if not registered_first:
        with pytest.raises(ab.GraphError, match=r"(?s)_linalg_check_errors.*run_decompositions"):
            engine.compile(graph)
        register()
    assert_answers(engine.compile(graph), "custom_inverse")
    assert checked == [(0, "linalg.inv", True)]


def test_the_signature_gives_names_and_defaults(engine):
    def scale(xp, x, factor=2, *, offset=0):
        return x * factor + offset

    assert ab.register_op("my.scale")(scale) is scale
    graph = graph_of(
        lambda g, x: [
            g.call("my.scale", x),
            g.call("my.scale", x, 3),
            g.call("my.scale", x=x, offset=1),
        ]
    )
    assert engine.compile(graph)(5) == [10, 15, 11]
    with pytest.raises(ab.GraphError, match="has no argument 'other'"):
        engine.compile(graph_of(lambda g, x: g.call("my.scale", x, other=1)))


def test_positional_arguments_bind_to_an_operator_that_is_registered_later(engine):
    graph = graph_of(lambda g, x: g.call("my.bump", x, 2))
    ab.register_op("my.bump", lambda xp, array, by: xp.add(array, by, out=array), writes="array")
    program, counts = engine.compile(graph), np.zeros(2)
    program(counts)
    assert counts.tolist() == [2, 2]
    with pytest.raises(ab.InputError, match="must be writable"):
        program(np.broadcast_to(0.0, 2))


def test_a_kernel_may_take_any_arguments(engine):
    ab.register_op("my.total", lambda xp, *terms, start=0: sum(terms, start))
    assert engine.compile(graph_of(lambda g, x: g.call("my.total", x, x, start=1)))(2) == 5


@pytest.mark.parametrize("views", [(), ["x"]])
def test_a_result_never_exposes_a_constant(engine, views):
    ab.register_op("my.same", lambda xp, x: x, views=views)
    program = engine.compile(graph_of(lambda g, x: g.call("my.same", np.zeros(3))))
    program(None)[:] = 1
    assert program(None).tolist() == [0, 0, 0]


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize(("views", "expected"), [((), [1, 1]), ("x", [1, 0])])
def test_a_write_passes_through_a_result_only_if_it_is_a_declared_view(
    engine, device, views, expected
):
    ab.register_op("my.tail", lambda xp, x: x[1:], views=views)
    ab.register_op("my.clear", lambda xp, x: x.fill(0), writes="x")

    def build(graph, x):
        doubled = graph.call(np.add, x, x)
        graph.call("my.clear", graph.call("my.tail", doubled))
        return doubled

    program = engine.compile(graph_of(build), device=device)
    assert ab.to_host(program(np.full(2, 0.5))).tolist() == expected


def test_effects_are_kept_and_stay_in_order(engine):
    seen = []
    ab.register_op("my.note", lambda xp, what: seen.append(what), effects=True)
    program = engine.compile(graph_of(lambda g, x: [g.call("my.note", n) for n in "aab"] and x))
    assert seen == []
    program(0)
    assert seen == list("aab")


def test_a_random_kernel_is_repeatable_with_a_seed(engine):
    ab.register_op("my.noise", lambda xp, n, *, rng: rng.random(n), random=True, cost=1e-8)
    graph = graph_of(lambda g, x: g.call("my.noise", 3))
    one, other = (engine.compile(graph, seed=1) for _ in range(2))
    draws = [one(0).tolist(), one(0).tolist()]
    assert draws[0] != draws[1]
    assert [other(0).tolist(), other(0).tolist()] == draws


@pytest.mark.parametrize("overload", ["tanh", "digamma", "linalg_svdvals"])
def test_a_built_in_aten_operator_gives_way_but_a_users_does_not(engine, overload):
    name = f"torch.ops.aten.{overload}.default"
    ab.register_op(name, lambda xp, self: self + 7)
    with pytest.raises(ab.GraphError, match=f"already an operator {name}: pass replace=True"):
        ab.register_op(name, lambda xp, self: self)
    assert engine.compile(graph_of(lambda g, x: g.call(name, x)))(np.zeros(1)) == 7


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_a_users_kernel_is_not_fused_as_the_built_in_one(engine, device):
    ab.register_op("torch.ops.aten.tanh.default", lambda xp, self: self + 7)
    x, graph = np.zeros(1 << 17, "f4"), ab.Graph()
    value = graph.input("x", TensorType(x.dtype, x.shape, Example(x.shape, 4)))
    for name in ("neg", "tanh", "neg", "abs"):
        target = f"torch.ops.aten.{name}.default"
        value = graph.insert(target, {"self": value}, [value.type]).output
    graph.output(value)
    program = engine.compile(graph, device=device)
    program.warm_up(x).result()
    assert (ab.to_host(program(x)) == 7).all()


def test_a_name_that_is_taken_is_replaced_only_on_request():
    name = "numpy.tanh"
    graph = graph_of(lambda g, x: g.call(name, x))
    with pytest.raises(ab.GraphError, match=f"already an operator {name}: pass replace=True"):
        ab.register_op(name, lambda xp, self: 7)
    assert ab.interpret(graph, np.zeros(1)) == 0
    ab.register_op(name, lambda xp, self: 7, replace=True)
    assert ab.interpret(graph, np.zeros(1)) == 7


@pytest.mark.parametrize(
    ("name", "kernel", "options", "message"),
    [
        (len, None, {}, "name first"),
        ("prim.If", lambda xp: 0, {"replace": True}, "the graph's own"),
        ("my.op", 3, {}, "must be a function"),
        ("my.op", lambda: 0, {}, "array namespace first"),
        ("my.op", lambda xp, x: 0, {"writes": ["y"]}, "no argument 'y'"),
        ("my.op", lambda xp, x: 0, {"views": ["xp"]}, "no argument 'xp'"),
        ("my.op", lambda xp, x, *rest: 0, {"writes": "x"}, "cannot take"),
        ("my.op", lambda xp, rng: 0, {"random": True}, r"\*, rng"),
        ("my.op", lambda xp: 0, {"cost": -1}, "positive number"),
    ],
)
def test_a_wrong_declaration_is_refused(name, kernel, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ab.register_op(name, kernel, **options)
    assert "my.op" not in REGISTRY
