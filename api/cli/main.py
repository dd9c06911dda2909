"""The commands. Each imports the engine itself, so that `--help` is quick."""

import contextlib
import importlib.metadata
import io
import logging
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import anabranch as ab
from anabranch.devices.device import backend_of
from anabranch.devices.structure import map_leaves

if TYPE_CHECKING:
    from anabranch.cli import overview

_INTERRUPTED = 128 + signal.SIGINT
_UNWRAPPED = 10_000
# Advice in the library's messages, as it applies on the command line.
_ADVICE = {
    "with placement=": "with --place",
    "in `constants`": "in --constants",
    "pass functions=": "it can be loaded only from Python, with functions=",
}

_app = typer.Typer(
    help="Run and inspect graphs: torch.export archives (.pt2) and graph text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _file(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, readable=False, show_default=False)


_Graph = Annotated[Path, typer.Argument(metavar="GRAPH", help="A .pt2 archive, or graph text.")]
_Constants = Annotated[Path | None, _file(metavar="W.npz", help="The arrays that a text names.")]
_Device = Annotated[
    str | None,
    typer.Option("--device", "-d", metavar="D", help="cpu (the default), cuda:N or sim:N."),
]
_Places = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Replace a device that the graph names. Repeatable."),
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"anabranch {importlib.metadata.version('anabranch')}")
        raise typer.Exit


@_app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@_app.command("run")
def _run(
    graph: _Graph,
    *,
    input: Annotated[
        Path | None, _file("--input", "-i", metavar="IN.npz", help="Arrays keyed by input name.")
    ] = None,
    output: Annotated[Path, _file("--output", "-o", metavar="OUT.npz", help="The file to write.")],
    device: _Device = None,
    place: _Places = None,
    constants: _Constants = None,
    profile: Annotated[
        Path | None, _file(metavar="RUN.json", help="Save a trace of the run for Perfetto.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Workers. By default one per core.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Make random draws repeatable.")
    ] = None,
) -> None:
    """Run a graph once, and save its outputs."""
    with _one_message():
        from anabranch.cli import array_files, overview
        from anabranch.engine.ir import safe_writing

        placement = _placement(device, place)
        read = {"GRAPH": graph, "--input": input, "--constants": constants}
        _require_writable({"--output": output, "--profile": profile}, read)
        loaded = _load(graph, constants)
        given = array_files.read(input) if input else {}
        inputs = array_files.inputs_from(given, loaded, input or "with no --input, the run")
        with ab.Engine(threads) as engine:
            program = engine.compile(loaded, device=device or "cpu", placement=placement, seed=seed)
            written = _bring_written_inputs(program, inputs)
            recording: Any = engine.profile() if profile else contextlib.nullcontext()
            with recording as trace:
                result = program(**inputs)
            arrays = array_files.arrays_of(result, written)
        writers: dict[Path, Callable[[Path], object]] = {profile: trace.save} if profile else {}
        safe_writing.write_all(writers | {output: partial(array_files.write, arrays=arrays)})
        rows = [(key, f"{array.dtype}{list(array.shape)}") for key, array in arrays.items()]
        _print(overview.Listing(f"Saved in {output}", (), rows))
        if profile:
            _console().print(_text(f"\n{trace.summary()}", has_lines=True), soft_wrap=True)


@_app.command("show")
def _show(
    graph: _Graph,
    device: _Device = None,
    place: _Places = None,
    constants: _Constants = None,
    draw: Annotated[
        Path | None, _file(metavar="PICTURE", help="Save a drawing: .svg, .png or .dot.")
    ] = None,
    scope: Annotated[
        str, typer.Option(metavar="LAYER", help="Draw only this layer.", show_default=False)
    ] = "",
    depth: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Draw layers this deep as one box each.")
    ] = None,
) -> None:
    """Print a graph's inputs, outputs, operators and plan, and draw it."""
    with _one_message():
        from anabranch.cli import overview
        from anabranch.engine.ir import drawing, safe_writing

        if not draw and (scope or depth is not None):
            raise ab.InputError("--scope and --depth are for a drawing: add --draw graph.svg")
        format = drawing.format_of(draw) if draw else ""
        placement = _placement(device, place)
        _require_writable({"--draw": draw}, {"GRAPH": graph, "--constants": constants})
        loaded = _load(graph, constants)
        for table in overview.graph_tables(loaded):
            _print(table)
        if draw:  # Before the plan, since a graph that cannot be compiled can still be drawn.
            drawn = loaded
            if device or placement:
                with contextlib.suppress(ab.GraphError):  # Compiling will say why.
                    drawn = ab.passes.place(loaded.copy(), device or "cpu", placement)
            picture = drawing.render(drawn, format, scope, depth)
            safe_writing.write_all({draw: lambda draft: draft.write_bytes(picture)})
        with ab.Engine() as engine:
            program = engine.compile(loaded, device=device or "cpu", placement=placement)
            _print(overview.plan_table(program))


@_app.command("devices")
def _devices() -> None:
    """List the devices that graphs can run on."""
    with _one_message():
        from anabranch.cli import overview

        rows = [(name, _advised(about)) for name, about in overview.device_rows()]
        _print(overview.Listing("Devices", (), rows))


def _load(graph: Path, constants: Path | None) -> "ab.Graph":
    from anabranch.cli import array_files

    return ab.load(graph, array_files.read(constants) if constants else None)


def _placement(device: str | None, places: list[str] | None) -> dict[Any, Any]:
    """Checks the devices too, before a large model is loaded."""
    placement = {}
    for place in places or ():
        old, equals, new = place.partition("=")
        if not equals:
            raise ab.InputError(f"--place takes OLD=NEW, such as cuda:1=cpu, got {place!r}")
        placement[ab.Device(old)] = ab.Device(new)
    for used in (ab.Device("cpu" if device is None else device), *placement.values()):
        backend_of(used)
    return placement


def _require_writable(targets: dict[str, Path | None], sources: dict[str, Path | None]) -> None:
    from anabranch.engine.ir import safe_writing

    taken = {role: path for role, path in sources.items() if path}
    for option, target in targets.items():
        if target is None:
            continue
        safe_writing.require_writable(target)
        for role, path in taken.items():
            both_exist = target.exists() and path.exists()
            if target.samefile(path) if both_exist else target.resolve() == path.resolve():
                raise ab.InputError(f"{option} would overwrite {role}, {path}: name another file")
        taken[option] = target


def _bring_written_inputs(program: "ab.Program", inputs: dict[str, Any]) -> dict[str, Any]:
    """Move what the graph writes to where it does so, which a program leaves to its caller."""
    written = {}
    for path, home in program.compiled.signature.written.items():
        with contextlib.suppress(LookupError, TypeError):  # The run will say what is wrong.
            inputs[path[0]] = _moved(inputs[path[0]], path[1:], home)
            written[".".join(map(str, path))] = reduce(getitem, path, inputs)
    return written


def _moved(item: Any, path: tuple[Any, ...], device: ab.Device) -> Any:
    if not path:
        return map_leaves(item, partial(ab.to_device, device=device))
    parts = list(item) if isinstance(item, tuple) else item
    parts[path[0]] = _moved(item[path[0]], path[1:], device)
    return tuple(parts) if isinstance(item, tuple) else parts


@contextlib.contextmanager
def _one_message() -> Iterator[None]:
    """Whatever goes wrong inside ends the command with a message and a status."""
    # A run reports its first error. The library would log any later ones, with tracebacks.
    logging.getLogger("anabranch").addHandler(logging.NullHandler())
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", str(message))
            yield
    except KeyboardInterrupt:
        _say("error", "interrupted")
        raise typer.Exit(_INTERRUPTED) from None
    except Exception as error:
        _say("error", _explanation(error))
        raise typer.Exit(1) from None


def _explanation(error: Exception) -> str:
    notes = getattr(error, "__notes__", [])
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        message = f"cannot read {error.filename}: {error.strerror}"
    elif not isinstance(error, ab.Error) and (notes or not message):  # A node's own error.
        message = f"{type(error).__name__}: {message}"
    return "\n".join([_advised(message), *notes])


def _advised(message: str) -> str:
    for in_python, here in _ADVICE.items():
        message = message.replace(in_python, here)
    return message


def _text(text: str, style: str = "", has_lines: bool = False) -> Text:
    """Rich takes a `Text` literally. Control characters would still reach the terminal."""
    from anabranch.engine.ir.spelling import printable

    return Text("\n".join(map(printable, text.split("\n") if has_lines else [text])), style)


def _console(to_stderr: bool = False) -> Console:
    console = Console(stderr=to_stderr)
    if not console.is_terminal:  # A line stays whole for `grep`.
        console.width = _UNWRAPPED
    return console


def _say(level: str, message: str) -> None:
    label = Text(f"{level}: ", "bold red" if level == "error" else "yellow")
    _console(to_stderr=True).print(label + _text(message, has_lines=True), soft_wrap=True)


def _print(table: "overview.Listing") -> None:
    rows = table.rows or [["none"]]
    has_header = bool(table.columns and table.rows)
    grid = Table(box=None, show_header=has_header, header_style="dim", padding=(0, 0, 0, 2))
    for name in table.columns or [""] * len(rows[0]):
        grid.add_column(name, overflow="fold")
    for row in rows:
        grid.add_row(*map(_text, row))
    console = _console()
    console.print(_text(table.title, "bold"))
    for segments in console.render_lines(grid, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()  # Rich pads every row to the widest.
        console.print(line, soft_wrap=True)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have no spelling in its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    _app(prog_name="anabranch")
