import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.frontends.text import parsing
from anabranch.engine.frontends.text.syntax import MAX_DEPTH
from tests.engine.frontends.text.comparing import round_trip

HERE = Path(__file__).parent
SAMPLE = (HERE / "format_1.txt").read_text("utf-8")
SCRIPTED = (HERE / "torchscript.txt").read_text("utf-8")
WEIGHT = np.array([1, 2, 3], np.float32)


def read(text):
    return ab.parse(text, {"layer.weight": WEIGHT}, {"shift": lambda x, by: x + by})


def test_stored_text_of_format_1_still_runs(engine):
    graph = round_trip(read(SAMPLE))
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    for run in (lambda *a, **k: ab.interpret(graph, *a, **k), engine.compile(graph)):
        result, literals, bias = run(x, 3, options={"mode": "fast", "sizes": [7]})
        np.testing.assert_array_equal(ab.to_host(result.total), (x * WEIGHT)[:, ::-1] + 1.5)
        assert (result.top, result.size, bias) == (34.5, 16, None)
        assert repr(literals) == (
            "(None, -0.0, -inf, (1-2j), b'\\x00\\xff', 'é\"', dtype('>i2'), Device('cuda:1'), "
            "range(0, 3), {1: [2.5]})"
        )
    with pytest.raises(ab.InputError, match="from 1 to 64"):
        ab.interpret(graph, x[:0], 3, options={"mode": "fast", "sizes": [7]})


def test_stored_torchscript_text_runs(engine):
    graph = round_trip(ab.parse(SCRIPTED))
    x = np.arange(3, dtype=np.float32)
    program = engine.compile(graph)
    total, counts = program(x=x, n=4)
    np.testing.assert_array_equal(total, (x + 0) + (x + 2) + 2 * x)
    assert counts == {"née": 2}
    with pytest.raises(ValueError, match="-1 is negative"):
        program(x, -1)


def outside_strings(text, pattern, replacement):
    return re.sub(rf'("(?:[^"\\]|\\.)*"|#.*)|{pattern}', lambda m: m[1] or replacement(m[0]), text)


RETYPINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n \n" + text.replace("\n", "  \n\n"),
    "no final newline": str.rstrip,
    "comments": lambda text: text.replace("\n", ' # aten::add(%x.1) "\n# graph(\n'),
    "one line": lambda text: " ".join(re.sub(r"(?m)(^| )#.*", "", text).split()),
    "tabs and hard spaces": lambda text: outside_strings(text, " ", lambda _: "\t\xa0"),
    "loose": lambda text: outside_strings(text, r"::|[][(){},:=@]", lambda mark: f" {mark}\n "),
    "tight": lambda text: outside_strings(text, r" *[,:=] *", str.strip),
}


@pytest.mark.parametrize("text", [SAMPLE, SCRIPTED], ids=["ours", "torchscript"])
@pytest.mark.parametrize("retyping", RETYPINGS)
def test_how_it_was_typed_or_saved_changes_nothing(text, retyping):
    assert str(read(RETYPINGS[retyping](text))) == str(read(text))


def test_containers_of_values_and_literal_results_are_shorthand():
    graph = ab.parse(
        'graph(%x, %v0): %v1 = numpy.stack([%x, %v0], axis=0) return({"y": %v1}, (%x, 1), 2)'
    )
    stacked, pair, two = ab.interpret(graph, 5, 6)
    assert (stacked["y"].tolist(), pair, two) == ([5, 6], (5, 1), 2)


def body(line):
    return f"anabranch format 1\ngraph(%x: int):\n  {line}\n  return(%x)\n"


def scripted(line):
    return f"graph(%x.1 : int):\n\n  {line}\n  return (%x.1)\n"


# The fault is where the ^ is.
FAULTS = [
    (body("%y = foo(%x ^%x)"), "expected ')', ',' or '[', got '%x'"),
    (body("%y = foo(^$)"), "got '$)'"),
    (body('%y = foo(^"abc)'), "a string that does not end on its line"),
    (body("%y = foo(^%z)"), "%z is not defined"),
    (body("%y = foo(^%y)"), "%y is not defined"),
    (body("^%x = foo()"), "%x is already defined"),
    (body("%y = foo(a=1, ^a=2)"), "a is given twice"),
    (body("%y = foo(^a=1, 2)"), "without a name follows"),
    (body("%y = foo(a=^x)"), "x is no literal"),
    (body('%y = foo(^__import__("os"))'), "__import__(...) is no literal"),
    (body("%y = foo(^numpy.load)"), "is no literal"),
    (body("%y = foo(^010)"), "octal or decimal"),
    (body(f"%y = foo(^{'9' * 5000})"), "too long"),
    (body("%y = foo(a=1 ^2)"), "a list needs brackets"),
    (body("%y = foo(^numpy.uint8(300))"), "cannot make this numpy.uint8"),
    (body("%y = foo(^numpy.float16(1e9))"), "cannot make this numpy.float16"),
    (body("%y = foo(^numpy.bytes_(9999999999))"), "cannot make this numpy.bytes_"),
    (body('%y = foo(^dtype("wide"))'), "cannot make this dtype"),
    (body("%y = foo(^{[1]: 2})"), "unhashable"),
    (body('%y = foo(^"\\Uffffffff")'), "beyond Unicode"),
    (body("%y = foo(Device{^tpu:0})"), "is no device"),
    (body("%y = foo(^Layout::SparseCoo)"), "Layout::SparseCoo is not supported"),
    (body("%y = ^&missing(%x)"), "pass functions={'missing': ...}"),
    (body('%y = ^prim.Constant(name="absent")'), "no constant named 'absent'"),
    (body("%y: ^real = foo()"), "there is no type real"),
    (body("%y: float32[^1.5] = foo()"), "expected a size, got 1.5"),
    (body("%y: float32[^root(n)] = foo()"), "expected a function of sizes"),
    (body("%y: list[^3] = foo()"), "expected a type, got 3"),
    (body("%y: ^dict[int] = foo()"), "is 2, not 1"),
    (body("%y = foo() @^colour(1)"), "expected one of device"),
    (body("%y = foo() @^scope(1)"), "expected a note like @scope"),
    (body('%y = foo() @^device("gpu")'), "is no device"),
    (body("%y = ^_operator.neg(1, 2)"), "takes 1 arguments, got 2"),
    (body("%y = ^_operator.neg(b=[%x])"), "has no argument 'b'"),
    (body("%y: str = ^prim.Literal(1)"), "expected str, got int"),
    (body("%y = ^prim.If(%x) { block(): return(%x) }"), "expected blocks"),
    (body("foo() { block(%y): return() } ^foo(%y)"), "%y is used outside its block"),
    (scripted("%y : int = aten::add(%x.1, ^%z)"), "%z is not defined"),
    (scripted("%y : ^= aten::add(%x.1)"), "expected '(' or a name, got '='"),
    (scripted('%y : int = ^prim::Constant[value="a"]()'), "a constant of the type int"),
    (scripted("%y : Tensor = prim::Constant[value=^<Tensor]()"), "got '<Tensor]()'"),
    (scripted("%y : int = ^prim::If(%x.1)"), "the blocks of prim::If: expected 2, got 0"),
    (scripted("%y : Future[int] = ^prim::fork_0()"), "lacks `with prim::fork_0"),
]


@pytest.mark.parametrize(("marked", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_shown_where_it_is(marked, message):
    with pytest.raises(ab.ParseError, match=re.escape(message)) as caught:
        ab.parse(marked.replace("^", ""))
    column = marked.splitlines()[2].index("^") + 1
    assert (caught.value.line, caught.value.column) == (3, column)
    first, shown, caret = str(caught.value).splitlines()
    assert first.startswith(f"line 3, column {column}: ")
    assert marked.partition("^")[2].startswith(shown[len(caret) - 1 :])
    assert len(first) < 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1, column 1: expected 'anabranch' or 'graph', got the end of the text"),
        ("graph(%x):\n", "line 1, column 11: .* got the end of the text"),
        ("graph(): return() more", "expected the end of the text, got 'more'"),
        ("# new\nanabranch format 2\n<?>", "line 2, column 18: this release reads format 1, not 2"),
    ],
)
def test_faults_of_the_whole_text(text, message):
    with pytest.raises(ab.ParseError, match=message):
        ab.parse(text)


def test_what_is_no_text_is_refused():
    with pytest.raises(TypeError, match="load"):
        ab.parse(HERE / "format_1.txt")


@pytest.mark.parametrize("text", [SAMPLE, SCRIPTED], ids=["ours", "torchscript"])
def test_damaged_text_parses_or_raises_parse_error(text):
    draw, refused = random.Random(0), 0
    tokens = re.findall(
        r'%?"(?:[^"\\]|\\.)*"|[-%&]?[\w.]+(?:::\w+)?|->|\S', re.sub("#.*", "", text)
    )
    for _ in range(150):
        damaged, at = list(tokens), draw.randrange(len(tokens))
        alike = [token for token in tokens if token[0].isalpha() == tokens[at][0].isalpha()]
        damaged[at : at + draw.randint(1, 2)] = draw.choices(alike, k=draw.randrange(2))
        try:
            round_trip(read(" ".join(damaged)))
        except ab.ParseError:
            refused += 1
    assert 75 < refused < 150


def nested_ifs(depth):
    opening = "".join(f"%y{i} = prim.If(%x) {{ block(): " for i in range(depth))
    closing = "".join(f"block(): return(%x) }} return(%y{i}) " for i in reversed(range(depth)))
    return f"graph(%x): {opening} return(7) {closing}"


def test_nesting_up_to_the_limit_runs(engine):
    graph = ab.parse(str(ab.parse(nested_ifs(MAX_DEPTH - 1))))
    assert ab.interpret(graph, True) == engine.compile(graph)(True) == 7


@pytest.mark.parametrize(
    "text",
    [
        nested_ifs(MAX_DEPTH),
        body("foo(" + "[" * 10**6),
        body("%y: " + "list[" * 10**5),
        scripted("%y : int" + "[]" * 10**3 + " = aten::foo()"),
        scripted(" = prim::If(%x.1) block0():" * 10**4),
    ],
    ids=range(5),
)
def test_deeper_nesting_is_refused(text):
    with pytest.raises(ab.ParseError, match=f"more than {MAX_DEPTH} deep"):
        ab.parse(text)


def test_a_text_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_CHARACTERS", len(SAMPLE))
    read(SAMPLE)
    with pytest.raises(ab.ParseError, match="the limit is"):
        read(SAMPLE + " ")


def test_threads_parse_at_once():
    texts = [str(read(SAMPLE.replace("0x10", str(index)))) for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert [str(graph) for graph in pool.map(read, texts)] == texts
