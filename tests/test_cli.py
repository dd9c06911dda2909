import errno
import importlib.metadata
import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import anabranch as ab
from anabranch.cli import overview
from anabranch.cli.main import main
from tests.engine.frontends.pt2.samples import calls_of, path_of
from tests.rigs import require_gpu

SCALE = "graph(%x: float32[n, 2], %by: float):\n  %y = numpy.multiply(%x, %by)\n  return(%y)"
X = np.float32([[1, 2], [3, 4]])
RUN = "run graph.txt --input in.npz --output out.npz"


@pytest.fixture
def anabranch(tmp_path, monkeypatch, capsys):
    """The command, in a folder that has `graph.txt` and `in.npz`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer sets its own.
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    given(SCALE, x=X, by=2)

    def command(line, *more):
        monkeypatch.setattr(sys, "argv", ["anabranch", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit.value.code, out=out, err=err)

    return command


def given(text, /, **arrays):
    Path("graph.txt").write_text(f"anabranch format 1\n{text}\n", encoding="utf-8")
    np.savez("in.npz", **arrays)


def saved(ran, path="out.npz"):
    assert (ran.status, ran.err) == (0, "")
    with np.load(path) as arrays:
        return {key: array.tolist() for key, array in arrays.items()}


def files():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def refusal(anabranch, line, *more):
    """The message of a command that fails, and leaves the folder as it was."""
    Path("out.npz").write_bytes(b"from an earlier run")
    before = files()
    ran = anabranch(line, *more)
    assert ran.status == 1
    assert ran.err.startswith("error: ")
    assert ran.err.count("error: ") == 1
    assert "Traceback" not in ran.err
    assert files() == before
    return ran.err


@pytest.mark.parametrize("device", ["cpu", "sim:1"])
def test_run_saves_the_outputs(anabranch, device):
    ran = anabranch(f"{RUN} --device {device} --threads 1")
    assert saved(ran) == {"output": [[2, 4], [6, 8]]}
    assert ran.out == "Saved in out.npz\n  output  float32[2, 2]\n"
    assert set(files()) == {"graph.txt", "in.npz", "out.npz"}


def flat(key, item):
    if isinstance(item, dict | list | tuple):
        parts = item.items() if isinstance(item, dict) else enumerate(item)
        return {k: v for name, part in parts for k, v in flat(f"{key}.{name}", part).items()}
    return {} if item is None else {key: item}


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("name", ["nested", "writes", "dtypes", "loop"])
def test_an_archive_gives_pytorchs_answer_under_the_keys_that_show_lists(anabranch, name, device):
    call = calls_of(name)[0]
    names = [value.name for value in ab.load(path_of(name)).inputs]
    inputs = dict(zip(names, call["args"], strict=False)) | call["kwargs"]
    np.savez("in.npz", **{k: v for n, item in inputs.items() for k, v in flat(n, item).items()})
    found = saved(anabranch(f"run -i in.npz -o out.npz -d {device}", path_of(name)))
    expected = flat("output", call["result"])
    assert [key for key in found if key.startswith("output")] == list(expected)
    for key, item in expected.items():
        if isinstance(item, np.ndarray):
            np.testing.assert_allclose(found[key], item.astype(complex), rtol=1e-5)
        else:
            assert found[key] == item
    listed = anabranch("show", path_of(name)).out.split("Outputs\n")[1].split("Operators")[0]
    assert [line.split()[0] for line in listed.splitlines()] == list(expected)


def test_scalars_lists_and_optional_inputs(anabranch):
    given(
        "graph(%n: int, %on: bool, %word: str, %sizes: list[int, ...], %pair: tuple[int, int],"
        " %rows: list[Tensor, ...], %table: dict[int, float], %bias: Optional[float],"
        ' %kind: DType):\n  %kinds = prim.Literal(value=("a", 1.5))\n'
        "  return({'n': %n, 'on': %on, 'file': %word, 'sizes': %sizes, 'pair': %pair,"
        " 'rows': %rows, 'table': %table, 'bias': %bias, 'kind': %kind})".replace("'", '"'),
        n=3,
        on=True,
        word="é",
        sizes=[4, 5],
        pair=(6, 7),
        kind="int8",
        **{"rows.0": [1], "rows.1": [2, 3], "table.8": 0.5},
    )
    assert saved(anabranch(RUN)) == {
        "n": 3,
        "on": True,
        "file": "é",
        "sizes": [4, 5],
        "pair.0": 6,
        "pair.1": 7,
        "rows.0": [1],
        "rows.1": [2, 3],
        "table.8": 0.5,
        "kind": "int8",
    }


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_bfloat16_is_read_either_way_and_saved_as_float32(anabranch, dtype):
    given("graph(%x: bfloat16[2]):\n %y = numpy.negative(%x)\n return(%y)", x=X[0].astype(dtype))
    ran = anabranch(RUN)
    assert saved(ran) == {"output": [-1, -2]}
    assert "float32[2]" in ran.out


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_an_input_that_the_graph_writes_is_saved_too(anabranch, device):
    def clear(x, pair):
        x[0] = pair[1][1] = 0

    Path("graph.txt").write_text(str(ab.trace(clear, X, (X.copy(), X.copy()))))
    np.savez_compressed("in.npz", x=np.asfortranarray(X), pair=[X, X])
    before = Path("in.npz").read_bytes()
    assert saved(anabranch(f"{RUN} -d {device}")) == {
        "input.x": [[0, 0], [3, 4]],
        "input.pair.1": [[1, 2], [0, 0]],
    }
    assert Path("in.npz").read_bytes() == before


def test_constants_places_and_seeds(anabranch):
    given(
        'graph():\n %w = prim.Constant(name="w")\n %y = numpy.negative(%w) @device("cuda:7")\n'
        " %r = numpy.random.random(size=2)\n return(%y, %r)",
        w=X,
    )
    line = "run graph.txt -o out.npz"
    assert "no constant named 'w' in --constants" in refusal(anabranch, line)
    line += " --constants in.npz --place cuda:7=sim:2 --seed"
    first, same, other = (saved(anabranch(line, seed)) for seed in (1, 1, 2))
    assert first == same != other
    assert first["output.0"] == (-X).tolist()


def test_a_profile_is_saved_and_summed_up(anabranch):
    ran = anabranch(f"{RUN} --profile run.json")
    assert saved(ran)
    events = json.loads(Path("run.json").read_text())["traceEvents"]
    assert any("multiply" in event["name"] for event in events if event["ph"] == "X")
    assert "multiply" in ran.out


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "in.npz lacks 'by'. The graph takes 'x' (float32[n, 2]), 'by' (float)"),
        ({"x": X, "by": 1, "bias": 1}, "in.npz has 'bias', which no input takes"),
        ({"arr_0": X, "by": 1}, "lacks 'x', and has 'arr_0'"),
        ({"x": X, "by": {"a": 1}}, "cannot read 'by' from in.npz: it holds Python objects"),
        ({"x": X.astype(float), "by": 1}, "input 'x': expected float32[n, 2], got float64[2, 2]"),
        ({"x": X[0], "by": 1}, "it has 1 axes, not 2"),
        ({"x": X, "by": [1, 2]}, "input 'by': expected float, got int64[2]"),
        ({"x": X, "by": "2"}, "input 'by': expected float, got str"),
    ],
)
def test_wrong_arrays(anabranch, arrays, message):
    given(SCALE, **arrays)
    assert message in refusal(anabranch, RUN)


def test_nothing_is_unpickled(anabranch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    given(SCALE, x=np.array([Trap()]), by=1)
    assert "never unpickled" in refusal(anabranch, RUN)
    assert "never unpickled" in refusal(anabranch, "show graph.txt --constants in.npz")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run lost.pt2 -i in.npz -o out.npz", "cannot read lost.pt2: No such file"),
        ("run folder -i in.npz -o out.npz", "cannot read folder: Is a directory"),
        ("run in.npz -i in.npz -o out.npz", "cannot load in.npz"),
        ("run graph.txt -o out.npz", "with no --input, the run lacks 'x', 'by'"),
        ("run graph.txt -i lost.npz -o out.npz", "cannot read lost.npz: No such file"),
        ("run graph.txt -i one.npy -o out.npz", "one.npy is no .npz file"),
        ("run graph.txt -i cut.npz -o out.npz", "cut.npz is no .npz file, or only part of one"),
        ("run graph.txt -i flipped.npz -o out.npz", "cannot read 'x' from flipped.npz: Bad CRC"),
        ("run graph.txt -i other.zip -o out.npz", "its entry 'notes.txt' is no NumPy array"),
        ("run graph.txt -i in.npz -o in.npz", "--output would overwrite --input"),
        ("run graph.txt -i in.npz -o link.npz", "--output would overwrite --input"),
        ("run graph.txt -i in.npz -o ./folder/../graph.txt", "--output would overwrite GRAPH"),
        ("run graph.txt -i in.npz -o new --profile new", "--profile would overwrite --output"),
        ("run graph.txt -i in.npz -o folder", "cannot write folder: Is a directory"),
        ("run graph.txt -i in.npz -o lost/out.npz", "cannot write lost/out.npz: its folder does"),
        ("run graph.txt -i in.npz -o in.npz/out.npz", "cannot write in.npz/out.npz: Not a dir"),
        (f"{RUN} --profile lost/run.json", "cannot write lost/run.json"),
        (f"{RUN} --device gpu", "'gpu' is no device: expected 'cpu', 'cuda:N' or 'sim:N'"),
        (f"{RUN} --device cuda:99", "sim:0"),
        (f"{RUN} --place cpu", "--place takes OLD=NEW"),
        ("show graph.txt --draw graph.jpg", "must end in .svg, .png or .dot"),
        ("show graph.txt --depth 1", "add --draw"),
        ("show graph.txt --draw a.dot --scope lost", "the scope 'lost' has nothing"),
    ],
)
def test_mistakes_on_the_line(anabranch, line, message):
    content = Path("in.npz").read_bytes()
    Path("folder").mkdir()
    Path("link.npz").symlink_to("in.npz")
    Path("cut.npz").write_bytes(content[:-30])
    Path("flipped.npz").write_bytes(content.replace(X.tobytes(), (-X).tobytes()))
    np.save("one.npy", X)
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    assert message in refusal(anabranch, line)


@pytest.mark.parametrize("line", ["run graph.txt", f"{RUN} --threads 0", "draw"])
def test_wrong_usage_has_status_2(anabranch, line):
    ran = anabranch(line)
    assert ran.status == 2
    assert "Usage" in ran.err


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = numpy.reshape(%x, 3)", "ValueError: cannot reshape"),
        ('%y = numpy.reshape(%x, 3) @scope("head")', "in node %y (numpy.reshape) in layer head"),
        ("%y = numpy.sin(%z)", "line 3, column 17: %z is not defined"),
        ("%y = mine.op(%x)", "these operators are not supported:\n  mine.op"),
        ("%y = &mine(%x)", "it can be loaded only from Python"),
        ("%y = prim.Literal(value=0x1000000000000000000)", "only a pickle could hold this int"),
        ('%y = prim.DictPack(%x, %x, keys=(1, "1"))', "two outputs would be saved under the key"),
    ],
)
def test_faults_of_the_graph(anabranch, body, message):
    given(f"graph(%x):\n {body}\n return(%y)", x=X)
    assert message in refusal(anabranch, f"{RUN} --profile run.json")


def test_a_warning_is_one_line(anabranch):
    given("graph(%x):\n %y = numpy.divide(%x, 0)\n return(%y)", x=X)
    ran = subprocess.run([sys.executable, "-m", "anabranch", *RUN.split()], capture_output=True)
    assert ran.returncode == 0
    assert ran.stderr.decode().splitlines() == ["warning: divide by zero encountered in divide"]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_write_that_breaks_off_leaves_nothing(anabranch, monkeypatch, fault):
    def break_off(file, *_, **__):
        file.write(b"half")
        raise fault

    monkeypatch.setattr(np.lib.format, "write_array", break_off)
    Path("out.npz").write_bytes(b"from an earlier run")
    before = files()
    ran = anabranch(f"{RUN} --profile run.json")
    assert (ran.status, ran.err) in [
        (1, "error: cannot write out.npz: No space left\n"),
        (130, "error: interrupted\n"),
    ]
    assert files() == before


def test_an_output_keeps_its_name_its_mode_and_its_link(anabranch):
    Path("private").touch(0o600)
    Path("link").symlink_to("private")
    assert saved(anabranch("run graph.txt -i in.npz -o link"), "private")
    assert Path("link").is_symlink()
    assert stat.S_IMODE(Path("private").stat().st_mode) == 0o600


def test_a_pipe_is_written_and_not_replaced(anabranch):
    os.mkfifo("pipe")
    reader = threading.Thread(target=lambda: Path("out.npz").write_bytes(Path("pipe").read_bytes()))
    reader.daemon = True
    reader.start()
    ran = anabranch("run graph.txt -i in.npz -o pipe")
    reader.join(60)
    assert saved(ran) == {"output": [[2, 4], [6, 8]]}
    assert Path("pipe").is_fifo()


def test_inputs_may_come_by_a_pipe(anabranch):
    reading, writing = os.pipe()
    with os.fdopen(reading):
        os.write(writing, Path("in.npz").read_bytes())
        os.close(writing)
        assert saved(anabranch(f"run graph.txt -i /dev/fd/{reading} -o out.npz"))


def test_ctrl_c_stops_an_endless_run(anabranch):
    given(
        "graph(%x):\n %y = prim.Loop(0x7fffffffffffffff, true, %x) {\n block(%trip: int, %z):\n"
        " %next = numpy.divide(%z, 0)\n return(true, %next)\n }\n return(%y)",
        x=X,
    )
    before = files()
    start = "import signal, anabranch.cli.main as c; signal.signal(2, signal.default_int_handler)"
    line = [sys.executable, "-c", f"{start}; c.main()", *RUN.split()]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "divide by zero" in process.stderr.readline()  # So the loop has begun.
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert process.stderr.read() == "error: interrupted\n"
        finally:
            process.kill()
    assert files() == before


def test_show(anabranch):
    ran = anabranch("show graph.txt --device sim:1 --draw graph.dot")
    assert (ran.status, ran.err) == (0, "")
    assert [" ".join(line.split()) for line in ran.out.splitlines()] == [
        *("Inputs", "x float32[n, 2]", "by float"),
        *("Outputs", "output Any"),
        *("Operators: 1 node, and 0 constants of 0.0 MB", "1 numpy.multiply"),
        "Plan: 2 nodes after optimising, in 1 strand",
        "Strand Runs on Nodes After First and last",
        "0 sim:1 stream 0 2 prim.Transfer ... numpy.multiply",
    ]
    assert "<b>Transfer</b>  on sim:1" in Path("graph.dot").read_text()


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_show_draws_a_png(anabranch):
    assert anabranch("show --draw graph.png", path_of("branches")).status == 0
    assert Path("graph.png").read_bytes().startswith(b"\x89PNG")


def test_show_says_that_dot_is_missing(anabranch, monkeypatch):
    monkeypatch.setenv("PATH", ".")
    assert "Graphviz's `dot` program" in refusal(anabranch, "show graph.txt --draw graph.svg")


def test_show_describes_and_draws_a_graph_that_cannot_run(anabranch):
    given("graph(%x):\n %y = mine.op(%x)\n return(%y)")
    for more in ("", "-d sim:0"):
        ran = anabranch(f"show graph.txt --draw graph.dot {more}")
        assert ran.status == 1
        assert "mine.op  not supported" in ran.out
        assert "ab.register_op" in ran.err
        assert "mine.op" in Path("graph.dot").read_text()
        Path("graph.dot").unlink()


def test_names_stay_text(anabranch, monkeypatch):
    name = r"[/bold][red]:smile:\u001b]0;title\u0007\u009b\r\u202e"
    given(
        f'graph(%"{name}"):\n %y = numpy.reshape(%"{name}", 3) @scope("{name}")\n'
        f' %z = "{name}"(%y)\n return({{"{name}": %z}})',
        **{"\x1b[2J": 1},
    )
    shown, refused = anabranch("show graph.txt"), anabranch(RUN)
    assert shown.out.count(name) == 3
    assert name in shown.err
    assert r"\x1b[2J" in refused.err
    given(f'graph(%x):\n %y = numpy.sin(%x) @scope("{name}")\n return({{"{name}": %y}})', x=X)
    ran = anabranch(f"{RUN} --profile run.json")
    assert list(saved(ran)) == [name]
    assert (shown.out + shown.err + refused.err + ran.out).replace("\n", "").isprintable()


def test_version(anabranch):
    assert anabranch("--version").out == f"anabranch {importlib.metadata.version('anabranch')}\n"


def test_devices(anabranch, monkeypatch):
    ran = anabranch("devices")
    names = [line.split()[0] for line in ran.out.splitlines()[1:]]
    assert (ran.status, names[0], names[-1]) == (0, "cpu", "sim:0")
    assert names[1:-1] == (list(map(str, ab.available_devices()[1:])) or ["no"])

    others = [ab.Device("cpu"), ab.Device("sim:1")]
    monkeypatch.setattr(overview, "available_devices", lambda: others)
    assert "sim:1 An accelerator" in " ".join(anabranch("devices").out.split())


def test_devices_gives_each_gpus_name_and_memory(anabranch):
    require_gpu()
    properties = ab.Device(0).xp.cuda.runtime.getDeviceProperties(0)
    row = f"cuda:0 {properties['name'].decode()}, {properties['totalGlobalMem'] / 2**30:.1f} GiB"
    assert row in " ".join(anabranch("devices").out.split())


def test_the_commands_in_the_manual_run(anabranch):
    root = Path(__file__).parents[1]
    Path("examples").symlink_to(root / "examples")
    page = (root / "docs/command-line.md").read_text(encoding="utf-8")
    setup, *commands = page.split("```sh\n")[1].split("```")[0].splitlines()
    exec(shlex.split(setup)[2])
    ran = [anabranch(command.removeprefix("anabranch ")) for command in commands]
    assert [(each.status, each.err) for each in ran] == [(0, "")] * 3
    assert np.shape(saved(ran[0])["output"]) == (8, 10)
