"""Finding by trial how a library's function can be called, and making arguments for such calls.

A call is source text. Its variables are single letters, which `make_arguments` explains.
"""

import dataclasses
import functools
import inspect
import re

import numpy as np

VARIABLES = "x y v i j m k c o".split()  # noqa: SIM905
_TRIALS = 60
_EMPTY = inspect.Parameter.empty

# For a parameter whose name is not in the table. The first of a function gets an array.
_ARRAYS = ["x", "x", "x", "x", "x", "x", "x.T", "x[::-1]", "v", "j", "m"]
_ANYTHING = ["y", "y", "y", "y", "x", "v", "v", "i", "j", "m", "c", "k", "1", "2", "3", "0.5"]
# An array in their place could ask for gigabytes.
_SIZES = "shape new_shape newshape reps dimensions dims output_shape window_shape"
_BY_NAMES = {
    "axis axis1 axisa source start": "0; -1; k; 1; None; (0, 1)",
    "axis2 destination": "-1; 1; 0",
    "axes": "(1, 0); (-1,); (0, 1); None; 1",
    "dtype type from_ to type1 type2": "np.float32; float; np.int32; complex; bool; y.dtype",
    _SIZES: "-1; (2, 3); x.shape; (1, -1); 2",
    "s": "(4, 6); (8,); y",
    "order": "'F'; 'C'; 'K'; 'A'; 1; 2",
    "keepdims return_index return_counts return_inverse density": "True",
    "where condition mask": "m; x > 0.5",
    "copy": "False; True; None",
    "indices ind obj": "i; j; k; [0, 1]",
    "indices_or_sections": "1; 2; [1, 3]",
    "arrays tup seq choices keys multi_index": "(x, y); [x, y]; [x, x, y]; x; (j, j)",
    "condlist": "[m, ~m]",
    "choicelist funclist": "[x, y]; [c, 2]",
    "n N M k kth offset shift decimals num deg ddof ndmin": "k; 1; 2; 3; -1",
    "repeats pad_width minlength bins size block_size": "2; 3; k + 1",
    "q": "0.5; c; [0.25, 0.75]; v",
    "initial fill_value a_min min nan left prepend": "c; k; 0.5; y",
    "a_max max right append": "c + 0.25; 2; y; None",
    "weights w": "y; v",
    "mode": "'same'; 'full'; 'wrap'; 'clip'; 'edge'; 'constant'; 'reflect'; 'r'",
    "kind": "'stable'",
    "side": "'right'",
    "norm": "'ortho'; 'forward'",
    "ord": "1; 2; np.inf; 'fro'",
    "casting": "'unsafe'; 'no'",
    "func func1d function": "np.sum; np.add",
    "device": "'cpu'",
    "X image input data": "x",
    "labels label_image y_true labels_true": "i; j; v; m",
    "y_pred labels_pred": "i // 2; j // 2; v * v; ~m",
    "y_score y_prob": "v",
}
_BY_NAME = {name: v.split("; ") for names, v in _BY_NAMES.items() for name in names.split()}
# These print, or have a failed call return uninitialised arrays.
_LEFT_ALONE = ("disp", "full_output", "show", "verbose")
_SEEDS = ("random_state", "rng", "seed")


@dataclasses.dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: str
    order: str = "C"  # Or "F", or "strided".
    oddity: str = ""  # "edges" of values, "aliased" or "read-only".


def _array(rng, shape, dtype, order="C"):
    whole = (*shape[:-1], 2 * shape[-1]) if order == "strided" and shape else shape
    kind, values = np.dtype(dtype).kind, rng.uniform(0.05, 0.95, whole)
    if kind == "c":
        values = values + 1j * rng.random(whole)
    elif kind != "f":
        values = values > 0.5 if kind == "b" else values * 5 + 1
    array = np.array(values, dtype, order="F" if order == "F" else "C")
    return array if whole == shape else array[..., ::-2]


def make_arguments(layout, seed, names):
    """`x` and `y` have the layout, and `j` and `m` are integers and a mask of that shape.

    `v` and `i` are a row of values and of indices, `k` and `c` an int and a float. `o` is `out`.
    """
    rng, shape = np.random.default_rng(seed), layout.shape
    makers = {
        "x": lambda: _array(rng, shape, layout.dtype, layout.order),
        "y": lambda: _array(rng, shape, layout.dtype),
        "v": lambda: _array(rng, shape[-1:], layout.dtype),
        "i": lambda: np.array(rng.integers(0, 3, shape[-1:])),
        "j": lambda: np.array(rng.integers(0, 2, shape)),
        "m": lambda: _array(rng, shape, "?"),
        "k": lambda: seed // 3 % 2,
        "c": lambda: rng.integers(1, 8).item() / 8,
    }
    made = {name: make() for name, make in makers.items() if name in names or name == "x"}
    x = made["x"]
    if layout.oddity == "edges":
        edges = {"f": [0, -3, np.nan], "c": [0, np.nan], "i": [0, -3]}.get(x.dtype.kind, [0])
        x.flat[1 : 1 + len(edges)] = edges
        for name in made.keys() & {"i", "j"}:
            made[name].flat[-1:] = 12
    elif layout.oddity == "aliased" and "y" in made:
        made["y"] = x
    x.flags.writeable = layout.oddity != "read-only"
    return made


def variables_in(text):
    found = re.findall(r"(?<![\w.'])[a-z]\b(?!=)", text)
    return [name for name in VARIABLES if name in found]


@functools.cache
def _compiled(text):
    return compile(text, "<trial>", "eval")


def evaluate(text, namespace, arguments):
    return eval(_compiled(text), namespace | arguments)


@dataclasses.dataclass(frozen=True)
class Target:
    """A function as users spell it. `given` has whole argument lists, where trial finds none."""

    name: str
    parameters: tuple[inspect.Parameter, ...] | None  # None for an attribute.
    given: tuple[str, ...] = ()


def parameters(required, optional=""):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return (
        *(inspect.Parameter(name, kind) for name in required.split()),
        *(inspect.Parameter(name, kind, default=None) for name in optional.split()),
    )


def parameters_of(function):
    try:
        return tuple(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return (inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL),)


def _choices(parameter, is_first):
    name, default = parameter.name, parameter.default
    if name in _LEFT_ALONE:
        return []
    if type(default) is bool:
        return [str(not default)]
    if default is _EMPTY and name not in _SIZES.split():
        known, others = _BY_NAME.get(name, []), _ARRAYS if is_first else _ANYTHING
        return known * len(others) * 2 + others * max(len(known), 1)
    if name in _BY_NAME or type(default) not in (int, float):
        return _BY_NAME.get(name, [])
    return [str(default + 1 if type(default) is int else default / 2)]


def _draw_call(target, chance, options, out):
    """The call, and the same with `out`, which is None, "keyword" or "position"."""
    if target.parameters is None:
        return target.name, target.name
    if target.given:
        return (f"{target.name}({chance.choice(target.given)})",) * 2
    named = [p for p in target.parameters if p.kind is not p.VAR_KEYWORD]
    places, keywords, is_method = [], {}, target.name.startswith("x.")
    for p in named:
        is_first = not (places or is_method)
        if p.kind is p.VAR_POSITIONAL:
            places += [chance.choice(_ARRAYS)] * is_first
            places += chance.choices([*_ANYTHING, "-1", "0"], k=chance.randrange(3))
        elif p.default is _EMPTY and p.kind is p.KEYWORD_ONLY:
            keywords[p.name] = chance.choice(_choices(p, is_first))
        elif p.default is _EMPTY or (is_first and p.kind is not p.KEYWORD_ONLY):
            places.append(chance.choice(_choices(p.replace(default=_EMPTY), is_first)))
        elif p.name in _SEEDS:
            keywords[p.name] = "0"
    rest = named[len(places) :]
    optional = [p for p in rest if p.default is not _EMPTY and _choices(p, False)]
    for p in chance.sample(optional, min(options, len(optional))):
        # Without `out`, a ufunc leaves what is not selected uninitialised.
        if p.name != "where" or out or "keepdims" in [p.name for p in named]:
            keywords[p.name] = chance.choice(_choices(p, False))
    for p in rest:
        if p.name == "out" or p.kind is p.KEYWORD_ONLY:
            break
        is_wanted = p.name in keywords and (p.kind is p.POSITIONAL_ONLY or chance.random() < 0.4)
        if not (is_wanted or out == "position"):
            break
        places.append(keywords.pop(p.name, repr(p.default)))

    def text(*more):
        return f"{target.name}({', '.join([*places, *more, *map('='.join, keywords.items())])})"

    # If `out` overlaps an input, NumPy may cast even the elements that `where` leaves out.
    into = chance.choice("o" if "where" in keywords else "ooox")
    return text(), text(*{None: [], "keyword": [f"out={into}"], "position": [into]}[out])


@dataclasses.dataclass(frozen=True)
class Call:
    text: str
    without_out: str
    layout: Layout
    namespace: dict

    def arguments(self, layout, seed):
        names = variables_in(self.text)
        made = make_arguments(layout, seed, names)
        if "o" in names:
            try:
                given = make_arguments(layout, seed, names)
                with np.errstate(all="ignore"):
                    like = np.asarray(evaluate(self.without_out, self.namespace, given))
            except Exception:
                like = made["x"]
            made["o"] = np.ones(like.shape, like.dtype)
        return made

    def result(self):
        return evaluate(self.text, self.namespace, self.arguments(self.layout, 0))


def find_call(target, chance, layouts, namespace, is_accepted=True):
    """One that the plain function accepts, or one that it refuses. None if trial finds none."""
    has_out = any(p.name == "out" for p in target.parameters or ())
    for trial in range(_TRIALS):
        is_bold = trial < _TRIALS // 2
        out = chance.choice([None, None, "keyword", "position"]) if has_out and is_bold else None
        options = chance.choice([0, 1, 1, 2] if is_bold else [0, 0, 1])
        without_out, text = _draw_call(target, chance, options, out)
        call = Call(text, without_out, chance.choice(layouts), namespace)
        try:
            call.result()
        except SyntaxError:  # A default that cannot be written down.
            continue
        except Exception:
            if not is_accepted:
                return call
        else:
            if is_accepted:
                return call
    return None
