"""One PTX instruction as one C statement. `prelude.h` has the functions that these call."""

import re

COOPERATING = re.compile(r"[\s{;](bar|barrier|shfl|vote|match|redux)\.")
TYPE = re.compile(r"pred|[busf]\d+|bf16|b?f16x2")
SPACES = {"global", "shared", "local", "const", "param"}
ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
AXES = {"x": 0, "y": 1, "z": 2}
LANE = "(t->index % WARP_SIZE)"
SPECIAL = {
    "%laneid": LANE,
    "%warpid": "(t->index / WARP_SIZE)",
    "%smid": "0",
    "%lanemask_eq": f"(1u << {LANE})",
    "%lanemask_lt": f"((1u << {LANE}) - 1)",
    "%lanemask_le": f"((2u << {LANE}) - 1)",
    "%lanemask_gt": f"(-2u << {LANE})",
    "%lanemask_ge": f"(-1u << {LANE})",
    "%dynamic_smem_size": "t->block->dynamic_smem_size",
    "WARP_SZ": "WARP_SIZE",
    "_": "sink",
    **dict.fromkeys(["%clock", "%clock64", "%globaltimer"], "t->block->clock()"),
    **{f"%tid.{axis}": f"t->tid[{index}]" for axis, index in AXES.items()},
    **{
        f"%{name}.{axis}": f"t->block->{name}[{index}]"
        for name in ("ntid", "ctaid", "nctaid")
        for axis, index in AXES.items()
    },
}
# `{f}` is C's suffix for single precision. Approximate instructions are computed exactly.
FLOAT = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "fma": "__builtin_fma{f}(a, b, c)",
    "mad": "__builtin_fma{f}(a, b, c)",
    "neg": "-a",
    "abs": "__builtin_fabs{f}(a)",
    "min": "minimum(a, b)",
    "max": "maximum(a, b)",
    "rcp": "1 / a",
    "sqrt": "__builtin_sqrt{f}(a)",
    "rsqrt": "1 / __builtin_sqrt(a)",
    "sin": "__builtin_sin{f}(a)",
    "cos": "__builtin_cos{f}(a)",
    "tanh": "__builtin_tanh{f}(a)",
    "ex2": "__builtin_exp2{f}(a)",
    "lg2": "__builtin_log2{f}(a)",
    "copysign": "__builtin_copysign{f}(b, a)",
}
# `{n}` is the width in bits, and `{signed}` is 0 or 1.
INTEGER = {
    "add": "a + b",
    "sub": "a - b",
    "div": "!b ? -1 : {signed} && b == -1 ? -a : a / b",
    "rem": "!b ? a : {signed} && b == -1 ? 0 : a % b",
    "neg": "-a",
    "abs": "a < 0 ? -a : a",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "sad": "c + (a < b ? b - a : a - b)",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "cnot": "!a",
    "popc": "__builtin_popcountll(a)",
    "clz": "a ? __builtin_clzll(a) - (64 - {n}) : {n}",
    "brev": "reverse_bits(a, {n})",
    "bfe": "extract_bits(a, b, c, {n}, {signed})",
    "bfi": "insert_bits(a, b, c, d)",
    "prmt": "permute(a, b, c)",
    "lop3": "look_up(a, b, c, d)",
}
COMPARISON = {
    "eq": "a == b",
    "ne": "(a < b || a > b)",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "lo": "a < b",
    "ls": "a <= b",
    "hi": "a > b",
    "hs": "a >= b",
    "equ": "!(a < b || a > b)",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "num": "(a == a && b == b)",
    "nan": "(a != a || b != b)",
}
CLASSES = {
    "finite": "__builtin_isfinite(a)",
    "infinite": "!!__builtin_isinf(a)",
    "number": "a == a",
    "notanumber": "a != a",
    "normal": "__builtin_isnormal(a) || a == 0",
    "subnormal": "__builtin_isfinite(a) && !__builtin_isnormal(a) && a != 0",
}
ATOMIC = {
    "exch": "b",
    "cas": "a == b ? c : a",
    "inc": "a >= b ? 0 : a + 1",
    "dec": "a == 0 || a > b ? b : a - 1",
    **{name: INTEGER[name] for name in ("add", "min", "max", "and", "or", "xor")},
}
LOGIC = {"and": "&", "or": "|", "xor": "^"}


class Unsupported(Exception):
    pass


def c_name(name):
    return "p_" + name.replace("%", "R").replace("$", "S")


def literal(text):
    """The bits of a PTX number."""
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):
        return f"0x{text[2:]}ull"
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", text):
        return f"({text.rstrip('U')}ull)"
    raise Unsupported(text)


def split(text):
    return [part.strip() for part in re.findall(r"(?:[^,{(]|\{[^}]*\}|\([^)]*\))+", text)]


def elements(operand):
    return split(operand[1:-1]) if operand[0] in "{(" else [operand]


def width(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("busf"))


def is_float(kind):
    return "f" in kind


def c_type(kind):
    if is_float(kind):
        return "f32" if kind == "f32" else "f64"
    return "u8" if kind == "pred" else kind.replace("b", "u")


class Instruction:
    def __init__(self, text, module):
        self.text, self.module = " ".join(text.split()), module
        found = re.match(r"(?:@(\S+) )?([\w.:]+) ?(.*)", self.text)
        if not found:
            raise Unsupported(self.text)
        self.guard, opcode, operands = found.groups()
        self.name, *self.modifiers = [part.partition("::")[0] for part in opcode.split(".")]
        self.types = [part for part in self.modifiers if TYPE.fullmatch(part)]
        self.type = self.types[-1] if self.types else None
        self.operands = split(operands)

    def translate(self):
        if special := getattr(self, f"op_{self.name}", None):
            body = special()
        elif self.type and is_float(self.type) and self.name in FLOAT:
            body = self.float_arithmetic()
        elif self.type and self.name in ("mul", "mad", "madc", "mul24", "mad24"):
            body = self.product()
        elif self.name in ("addc", "subc") or self.has("cc"):
            body = self.carrying(self.bind() + f"u{width(self.type)} x = a, y = b;")
        elif self.type and self.name in INTEGER:
            body = self.integer_arithmetic()
        else:
            raise Unsupported(self.text)
        return f"if ({self.value(self.guard, 'pred')}) {{{body}}}" if self.guard else f"{{{body}}}"

    # Operands

    def has(self, modifier):
        return modifier in self.modifiers

    def choice(self, options, default=None):
        return next((part for part in self.modifiers if part in options), default)

    def bits(self, operand):
        if operand in SPECIAL:
            return SPECIAL[operand]
        if operand[0] in "-0123456789":
            return literal(operand)
        base, plus, offset = (part.strip() for part in operand.partition("+"))
        if plus:
            return f"({self.bits(base)} + {literal(offset)})"
        return self.module.symbols.get(operand) or c_name(operand)

    def number(self, bits, kind):
        if not is_float(kind):
            return f"({c_type(kind)})({bits})"
        return (
            f"from_f32(flush({bits}))"
            if kind == "f32" and self.has("ftz")
            else f"from_{kind}({bits})"
        )

    def value(self, operand, kind):
        if kind == "pred":
            return f"({'~' * operand.startswith('!')}{self.bits(operand.lstrip('!'))} & 1)"
        if is_float(kind) and re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", operand):
            return operand
        return self.number(self.bits(operand), kind)

    def encoded(self, expression, kind):
        if not is_float(kind):
            return f"({c_type(kind)})({expression})"
        if self.has("sat"):
            expression = f"saturate({expression})"
        if self.has("relu"):
            expression = f"({{f64 r = {expression}; r < 0 ? 0 : r;}})"
        bits = f"to_{kind}({expression})"
        return f"flush({bits})" if kind == "f32" and self.has("ftz") else bits

    def assign(self, expression, kind=None):
        return f"{self.bits(self.operands[0])} = {self.encoded(expression, kind or self.type)};"

    def bind(self, count=4, kind=None, shift=0):
        """Declare the source operands as a, b, c and d. `shift` picks a half of a pair."""
        kind = kind or self.type
        qualifier = "volatile " if self.choice(ROUNDING) else ""
        values = [
            self.number(f"{self.bits(each)} >> {shift}", kind) if shift else self.value(each, kind)
            for each in self.operands[1 : 1 + count]
        ]
        named = zip("abcd", values, strict=False)
        return "".join(f"{qualifier}{c_type(kind)} {name} = {value};" for name, value in named)

    def rounded(self, expression, kind):
        """The bits of a result, rounded in the direction that the instruction names."""
        mode = ROUNDING.get(self.choice(ROUNDING))
        if not mode:
            return self.encoded(expression, kind)
        if (self.name, kind, mode) == ("fma", "f32", "FE_DOWNWARD"):
            return self.encoded("fma_downward(a, b, c)", kind)
        if kind == "bf16":
            return f"to_bf16_towards({mode}, {expression})"
        narrow = "_Float16" if kind == "f16" else kind
        computed = (
            f"fesetround({mode}); volatile {narrow} r = {expression}; fesetround(FE_TONEAREST);"
        )
        return f"({{{computed} {self.encoded('r', kind)};}})"

    def address(self, operand, size):
        bits, space = self.bits(operand[1:-1].strip()), self.choice(SPACES)
        if space == "shared":
            return f"in_shared({bits}, {size})"
        if space in ("global", None):
            return f"checked(t, {bits}, {size}, {int(space is None)})"
        return f"(char *)({bits})"

    # Arithmetic

    def float_arithmetic(self):
        kind = self.type.removesuffix("x2")
        expression = FLOAT[self.name].format(f="f" * (kind == "f32"))
        if self.has("NaN"):
            expression = f"a != a || b != b ? a + b : {expression}"
        result = self.rounded(expression, kind)
        halves = [
            f"(u64)({{{self.bind(kind=kind, shift=shift)}{result};}}) << {shift}"
            for shift in ((0,) if kind == self.type else (0, 16))
        ]
        return f"{self.bits(self.operands[0])} = {' | '.join(halves)};"

    def integer_arithmetic(self):
        if len(self.modifiers) > 1:
            raise Unsupported(self.text)
        expression = INTEGER[self.name].format(n=width(self.type), signed=int(self.type[0] == "s"))
        return self.bind() + self.assign(expression)

    def product(self):
        sign, size = c_type(self.type)[0], width(self.type)
        wide = f"{sign}{2 * size}"
        factors = f"({wide})a * b"
        if self.name.endswith("24"):
            factors, size = f"({wide})(a << 8 >> 8) * (b << 8 >> 8)", 16
        value = f"({factors} >> {size})" if self.has("hi") else factors
        result = wide if self.has("wide") else self.type
        addend = self.value(self.operands[3], result) if len(self.operands) > 3 else "0"
        if self.name == "madc" or self.has("cc"):
            return self.carrying(self.bind(2) + f"u{size} x = {value}, y = {addend};")
        return self.bind(2) + self.assign(f"{value} + {addend}", result)

    def carrying(self, declarations):
        sign = "-" if self.name.startswith("sub") else "+"
        incoming = "carry" if self.name.endswith("c") else "0"
        outgoing = f"carry = sum >> {width(self.type)} & 1;" * self.has("cc")
        total = f"u128 sum = (u128)x {sign} y {sign} {incoming};"
        return declarations + total + outgoing + self.assign("sum")

    def shift(self, expression):
        count = f"u32 n = {self.bits(self.operands[2])};"
        return self.bind(1) + count + self.assign(expression.format(n=width(self.type)))

    def op_shl(self):
        return self.shift("n < {n} ? (u64)a << n : 0")

    def op_shr(self):
        return self.shift("n < {n} ? a >> n : -(a < 0)")

    def op_shf(self):
        count = "(c > 32 ? 32 : c)" if self.has("clamp") else "(c & 31)"
        moved = f"<< {count} >> 32" if self.has("l") else f">> {count}"
        return self.bind() + self.assign(f"((u64)b << 32 | a) {moved}")

    def op_bfind(self):
        top = "63 - __builtin_clzll(a)"
        found = f"{width(self.type) - 1} - ({top})" if self.has("shiftamt") else top
        return self.bind() + "if (a < 0) a = ~a;" + self.assign(f"a ? {found} : -1", "u32")

    def op_cvt(self):
        target, source = self.types
        destination = self.bits(self.operands[0])
        if target.endswith("x2"):
            high, low = (self.rounded(name, target[:-2]) for name in "ab")
            return f"{self.bind()}{destination} = (u32){high} << 16 | {low};"
        value = "a"
        if whole := self.choice(TO_INTEGER):
            value = f"__builtin_{TO_INTEGER[whole]}(a)"
        if is_float(target):
            if target == "f32" and not is_float(source):
                value = "(f32)a"
            return f"{self.bind()}{destination} = {self.rounded(value, target)};"
        if not (is_float(source) or self.has("sat")):
            return self.bind() + self.assign("a", target)
        size = width(target)
        low = -(1 << size - 1) if target[0] == "s" else 0
        high = low + (1 << size) - 1
        of_nan = 1 << size - 1 if 64 in (size, width(source)) else 0
        exact = "f64" if is_float(source) else "s128"
        clamped = f"v <= {low}.0 ? {low}ull : v >= {high + 1}.0 ? {high}ull : (u64)({target})v"
        result = self.assign(f"v != v ? {of_nan}ull : {clamped}", target)
        return f"{self.bind()}{exact} v = {value};{result}"

    # Comparing and choosing

    def comparison(self, negation="", kind=None, shift=0):
        test = f"{negation}({COMPARISON[self.modifiers[0]]})"
        if logic := self.choice(LOGIC):
            test += f" {LOGIC[logic]} {self.value(self.operands[3], 'pred')}"
        return f"({{{self.bind(2, kind, shift)}{test};}})"

    def op_setp(self):
        names = [self.bits(name.strip()) for name in self.operands[0].split("|")]
        if self.type.endswith("x2"):
            tests = [self.comparison("", self.type[:-2], shift) for shift in (0, 16)]
        else:
            tests = [self.comparison(), self.comparison("!")]
        pairs = list(enumerate(zip(names, tests, strict=False)))
        computed = "".join(f"u64 q{index} = {test};" for index, (_, test) in pairs)
        return computed + "".join(f"{name} = q{index};" for index, (name, _) in pairs)

    def op_set(self):
        target = self.types[0].removesuffix("x2")
        if not self.type.endswith("x2"):
            return self.assign(f"{self.comparison()} ? {1 if is_float(target) else -1} : 0", target)
        true = f"to_{target}(1)" if is_float(target) else "0xffff"
        low, high = (f"({self.comparison('', self.type[:-2], n)} ? {true} : 0)" for n in (0, 16))
        return self.assign(f"(u32){high} << 16 | {low}", "u32")

    def op_testp(self):
        return self.bind() + self.assign(CLASSES[self.modifiers[0]], "pred")

    def op_selp(self):
        target, yes, no, test = self.operands
        condition = self.value(test, "pred")
        return f"{self.bits(target)} = {condition} ? {self.bits(yes)} : {self.bits(no)};"

    def op_slct(self):
        target, yes, no, test = self.operands
        condition = f"{self.value(test, self.type)} >= 0"
        return f"{self.bits(target)} = {condition} ? {self.bits(yes)} : {self.bits(no)};"

    # Moving data

    def op_mov(self):
        targets, sources = map(elements, self.operands)
        size = width(self.type) // max(len(targets), len(sources))
        if len(targets) == len(sources) == 1:
            return f"{self.bits(targets[0])} = {self.bits(sources[0])};"
        if width(self.type) > 64 or len(targets) == len(sources):
            raise Unsupported(self.text)
        if len(sources) > 1:
            parts = (f"(u64)(u{size}){self.bits(s)} << {size * i}" for i, s in enumerate(sources))
            return f"{self.bits(targets[0])} = {' | '.join(parts)};"
        parts = (f"{self.bits(t)} = (u{size})(v >> {size * i});" for i, t in enumerate(targets))
        return f"u64 v = {self.bits(sources[0])};{''.join(parts)}"

    def pointer(self, operand, count=1):
        size = width(self.type)
        item = f"{'s' if self.type[0] == 's' else 'u'}{size}"
        volatile = "volatile " * bool(self.choice({"volatile", "relaxed", "acquire", "release"}))
        return f"{volatile}{item} *p = (void *){self.address(operand, size // 8 * count)};"

    def op_ld(self):
        targets = elements(self.operands[0])
        loads = (f"{self.bits(target)} = p[{index}];" for index, target in enumerate(targets))
        return self.pointer(self.operands[1], len(targets)) + "".join(loads)

    op_ldu = op_ld

    def op_st(self):
        sources = elements(self.operands[1])
        stores = (f"p[{index}] = {self.bits(source)};" for index, source in enumerate(sources))
        return self.pointer(self.operands[0], len(sources)) + "".join(stores)

    def op_cvta(self):
        base = f" {'-' if self.has('to') else '+'} (u64)t->block->shared" * self.has("shared")
        return self.assign(self.bits(self.operands[1]) + base)

    def op_isspacep(self):
        base, size = {
            "shared": ("(u64)t->block->shared", "SHARED_SIZE"),
            "global": ("t->block->arena", "t->block->arena_size"),
            "local": ("((u64)&carry - 65536)", "131072"),
        }[self.modifiers[0]]
        return self.assign(f"{self.bits(self.operands[1])} - {base} < {size}", "pred")

    def op_atom(self):
        if self.type.endswith("x2"):
            raise Unsupported(self.text)
        target, address, *sources = self.operands
        given = zip("bc", (self.value(source, self.type) for source in sources), strict=False)
        kind, new = c_type(self.type), self.encoded(ATOMIC[self.choice(ATOMIC)], self.type)
        return (
            self.pointer(address).replace("volatile ", "")
            + "".join(f"{kind} {name} = {value};" for name, value in given)
            + f"typeof(*p) old = *p; for (;;) {{{kind} a = {self.number('old', self.type)};"
            + f"if (__atomic_compare_exchange_n(p, &old, {new}, 0, 5, 5)) break;}}"
            + f"{self.bits(target)} = old;"
        )

    def op_red(self):
        self.operands.insert(0, "_")
        return self.op_atom()

    def op_membar(self):
        return "__sync_synchronize();"

    op_fence = op_membar

    def op_prefetch(self):
        return ""

    op_nanosleep = op_prefetch

    # Control

    def op_bra(self):
        return f"goto {c_name(self.operands[0])};"

    def op_brx(self):
        labels = enumerate(self.module.branch_targets[self.operands[1]])
        cases = "".join(f"case {index}: goto {c_name(label)};" for index, label in labels)
        return f"switch ({self.value(self.operands[0], 'u32')}) {{{cases}}}"

    def op_call(self):
        name, *indirect = (each for each in self.operands if each[0] != "(")
        if indirect:
            raise Unsupported(self.text)
        lists = (elements(each) for each in self.operands if each[0] == "(")
        arguments = [c_name(item) for items in lists for item in items if item]
        return f"{c_name(name)}({', '.join(['t', *arguments])});"

    def op_ret(self):
        return "return;"

    op_exit = op_ret

    def op_trap(self):
        return "t->block->fault(t, LAUNCH_FAILURE);"

    # Threads that work together

    def op_bar(self):
        if self.has("warp"):
            return f"t->block->exchange(t, {self.bits(self.operands[0])}, 0);"
        if self.has("sync") and len(self.operands) == 1:
            return "t->block->barrier(t, 0);"
        if not (self.has("red") and len(self.operands) == 3):
            raise Unsupported(self.text)
        vote = self.value(self.operands[2], "pred")
        if self.has("and"):
            return self.assign(f"!t->block->barrier(t, !{vote})")
        return self.assign(f"{'!!' * self.has('or')}t->block->barrier(t, {vote})")

    op_barrier = op_bar

    def op_shfl(self):
        target, _, in_range = (name.strip() for name in self.operands[0].partition("|"))
        mode = self.choice({"up", "down", "bfly", "idx"})
        return (
            f"{self.bind()}const u32 *values = t->block->exchange(t, d, a);"
            f"int lane = source_lane(SHUFFLE_{mode}, {LANE}, b, c);"
            f"{self.bits(target)} = lane < 0 ? a : values[lane];"
            f"{self.bits(in_range or '_')} = lane >= 0;"
        )

    def op_vote(self):
        vote, mask = self.value(self.operands[1], "pred"), self.bits(self.operands[2])
        yes, no = (f"lanes_with(t, {mask}, 1 + {vote}, {wanted})" for wanted in (2, 1))
        results = {"ballot": yes, "any": f"!!{yes}", "all": f"!{no}", "uni": f"!{yes} | !{no}"}
        return self.assign(results[self.choice(results)])

    def op_activemask(self):
        """Threads run one at a time, and a GPU may also leave a thread on its own."""
        return self.assign(SPECIAL["%lanemask_eq"])
