"""Control-flow nodes built by hand. Each block is a function of its parameters."""

from anabranch.engine.ir.types import ANY


def with_blocks(graph, target, arguments, outputs, parameters, *bodies):
    node = graph.insert(target, arguments, [ANY] * outputs)
    for body in bodies:
        block = node.add_block()
        with graph.inserting_before(block):
            for result in body(*(block.add_input() for _ in range(parameters))):
                block.add_output(graph.value_of(result))
    return node.outputs


def numbered(*arguments):
    return {str(position): item for position, item in enumerate(arguments)}


def fork(graph, body, target="prim.Fork"):
    return with_blocks(graph, target, {}, 1, 0, lambda: [body()])[0]


def lazy(graph, body):
    return fork(graph, body, "prim.Lazy")


def branch(graph, condition, if_true, if_false, outputs=1):
    return with_blocks(graph, "prim.If", {"condition": condition}, outputs, 0, if_true, if_false)


def loop(graph, trips, body, *carried):
    """`body(trip, *carried)` gives the next carried values."""
    arguments, count = numbered(trips, True, *carried), len(carried)
    return with_blocks(
        graph, "prim.Loop", arguments, count, count + 1, lambda *p: [True, *body(*p)]
    )


def call(graph, body, *args, outputs=1):
    return with_blocks(graph, "prim.Call", numbered(*args), outputs, len(args), body)
