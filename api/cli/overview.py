"""Graphs, plans and devices as tables of text, for the command line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anabranch.cli.array_files import input_keys, output_keys
from anabranch.devices import CPU, Device, DeviceError, available_devices
from anabranch.devices.device import backend_of
from anabranch.devices.registry import SIM_DEVICES
from anabranch.engine.ir import Graph, nodes
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.sizes import Symbol, symbols_in
from anabranch.engine.ir.types import LiteralType, OptionalType, Type
from anabranch.engine.programs.program import Program
from anabranch.engine.runtime.plan import Strand
from anabranch.engine.threads import blas

_STRANDS_SHOWN = 100
_PREDECESSORS_SHOWN = 6


class Listing(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def graph_tables(graph: Graph) -> Iterator[Listing]:
    inputs = [(key, str(type_), _remark(type_)) for key, type_ in input_keys(graph)]
    yield Listing("Inputs", (), inputs)
    yield Listing("Outputs", (), [(key, str(type_)) for key, type_ in output_keys(graph)])
    counts = Counter(node.target for node in graph.block.walk() if node.target != nodes.CONSTANT)
    weights = sum(array.nbytes for array in graph.constants.values())
    yield Listing(
        f"Operators: {_counted(counts.total(), 'node')}, and "
        f"{_counted(len(graph.constants), 'constant')} of {weights / 1e6:,.1f} MB",
        (),
        [
            (f"{count:,}", target, "" if target in REGISTRY else "not supported")
            for target, count in counts.most_common()
        ],
    )


def _remark(type_: Type) -> str:
    if isinstance(type_, LiteralType | OptionalType):
        return "may be omitted"
    sizes = getattr(type_, "shape", None) or [getattr(type_, "size", None)]
    symbols = dict.fromkeys(symbol for size in sizes for symbol in symbols_in(size))
    return ", ".join(filter(None, map(_bounds, symbols)))


def _bounds(symbol: Symbol) -> str:
    if symbol.high is not None:
        return f"{symbol} from {symbol.low or 0} to {symbol.high}"
    return f"{symbol} at least {symbol.low}" if symbol.low else ""


def plan_table(program: Program) -> Listing:
    strands = program.compiled.plan.strands
    numbers = {strand: str(number) for number, strand in enumerate(strands)}

    def row(strand: Strand) -> list[str]:
        after = [numbers[other] for other in strand.after]
        if len(after) > _PREDECESSORS_SHOWN:
            after[_PREDECESSORS_SHOWN:] = ["..."]
        ends = dict.fromkeys([*strand.nodes[:1], *strand.nodes[-1:]])
        return [
            numbers[strand],
            "cpu" if strand.device is CPU else f"{strand.device} stream {strand.stream}",
            f"{len(strand.nodes):,}",
            ", ".join(after),
            " ... ".join(node.target.removeprefix("torch.ops.") for node in ends),
        ]

    size = _counted(sum(len(strand.nodes) for strand in strands), "node")
    title = f"Plan: {size} after optimising, in {_counted(len(strands), 'strand')}"
    if len(strands) > _STRANDS_SHOWN:
        title += f"; the first {_STRANDS_SHOWN} follow"
    columns = ("Strand", "Runs on", "Nodes", "After", "First and last")
    return Listing(title, columns, list(map(row, strands[:_STRANDS_SHOWN])))


def device_rows() -> list[tuple[str, str]]:
    rows = [("cpu", f"NumPy, on {_counted(blas.usable_cores(), 'core')}")]
    rows += [(str(gpu), backend_of(gpu).describe(gpu)) for gpu in available_devices()[1:]]
    try:
        backend_of(Device(0))
    except DeviceError as reason:
        rows.append(("no GPU", str(reason)))
    rows.append((f"sim:0 to sim:{SIM_DEVICES - 1}", "Simulated GPUs, which compute on the CPU"))
    return rows
