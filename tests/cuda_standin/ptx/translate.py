"""Turns a PTX module into a shared object: its declarations, functions and calls.

Usage: translate.py MODULE.ptx MODULE.so. The C source is left beside the result.
"""

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))

from instructions import COOPERATING, Instruction, Unsupported, c_name, literal  # noqa: E402

PIECE = re.compile(
    r"""\s*(?:
      (?P<ignored>\.(?:version|target|address_size|loc|file)\b[^\n]*|\.pragma[^;]*;|;)
    | (?P<brace>[{}])
    | (?P<targets>[\w$]+)\s*:\s*\.branchtargets(?P<labels>[^;]*);
    | (?P<label>[\w$]+)\s*:(?!:)
    | (?P<header>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*)
    | (?P<statement>[^;]+);
    )""",
    re.VERBOSE,
)
HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.S)
VARIABLE = re.compile(
    r"\.(global|const|shared|local|param)\b(.*?)\.[busf]f?(\d+)\b(?:\s+\.\w+(?:\s+\d+)?)*"
    r"\s*([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?$",
    re.S,
)
# The functions that the real driver supplies.
BUILT_IN = {"__assertfail": "t->block->fault(t, ASSERTION);", "vprintf": ""}
FLAGS = "-O1 -march=native -w -shared -fPIC -fvisibility=hidden -nostartfiles -Wl,-e,module"
EXACT = "-ffp-contract=off -fno-strict-aliasing -fwrapv -fno-math-errno -fno-stack-protector"


class Variable:
    def __init__(self, text):
        found = VARIABLE.search(text.strip())
        if not found:
            raise Unsupported(text)
        self.space, attributes, bits, self.name, sizes, self.initial = found.groups()
        self.bits, self.count = int(bits), 1
        for size in re.findall(r"\[(\d*)\]", sizes):
            self.count *= int(size or 0)
        if vector := re.search(r"\.v(\d)", attributes):
            self.count *= int(vector[1])
        self.size = self.count * self.bits // 8

    def declaration(self):
        return f"u{self.bits} {c_name(self.name)}[{self.count}] __attribute__((aligned(16)))"


class Module:
    def __init__(self, ptx):
        self.lines, self.kernels, self.globals = [], [], []
        self.symbols = {}  # The C expression for each variable's address.
        self.branch_targets = {}
        self.shared_size = self.depth = 0
        self.opening = None  # What follows the brace of the function whose header was just read.
        self.cooperates = bool(COOPERATING.search(ptx))
        ptx = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.S).rstrip()
        position = 0
        while position < len(ptx):
            piece = PIECE.match(ptx, position)
            if not piece:
                raise Unsupported(ptx[position : position + 80])
            position = piece.end()
            self.read(piece, is_declaration=ptx[position : position + 1] == ";")

    def read(self, piece, is_declaration):
        if piece["brace"]:
            self.depth += 1 if piece["brace"] == "{" else -1
            self.lines.append(piece["brace"] + (self.opening or ""))
            self.opening = None
        elif piece["targets"]:
            self.branch_targets[piece["targets"]] = re.findall(r"[\w$]+", piece["labels"])
        elif piece["label"]:
            self.lines.append(f"{c_name(piece['label'])}:;")
        elif piece["header"]:
            self.function(piece["header"], is_declaration)
        elif text := piece["statement"]:
            if text.startswith(".reg"):
                self.registers(text)
            elif text.startswith("."):
                self.variable(Variable(text))
            else:
                self.lines.append(Instruction(text, self).translate())

    def function(self, header, is_declaration):
        kind, results, name, parameters, tail = HEADER.search(header).groups()
        texts = f"{results or ''},{parameters or ''}".split(",")
        variables = [Variable(text) for text in texts if text.strip()]
        self.symbols.update({each.name: f"(u64){c_name(each.name)}" for each in variables})
        pointers = [f"void *{c_name(each.name)}" for each in variables]
        self.opening = "u64 carry = 0, sink;"
        if kind == "entry":
            for index, pointer in enumerate(pointers):
                self.opening += f"{pointer} = t->block->parameters[{index}];"
            pointers, limit = [], 1024
            if bound := re.search(r"\.maxntid([\d,\s]+)", tail):
                limit = 1
                for size in bound[1].split(","):
                    limit *= int(size)
            sizes = "".join(f"{each.size}, " for each in variables)
            fields = f"{int(self.cooperates)}, {limit}, {len(variables)}, (const u32[]){{{sizes}0}}"
            self.kernels.append(f'{{"{name}", {c_name(name)}, {fields}}},')
        self.lines.append(
            f"static void {c_name(name)}({', '.join(['struct Thread *t', *pointers])})"
        )
        if is_declaration:
            if ".extern" in header and name not in BUILT_IN:
                raise Unsupported(f"the external function {name}")
            self.lines.append(f"{{{BUILT_IN[name]}}}" if name in BUILT_IN else ";")
            self.opening = None

    def registers(self, text):
        names = []
        for name in re.sub(r"^\.reg\s*\.\w+", "", text).split(","):
            name, _, count = name.strip().rstrip(">").partition("<")
            names += [f"{name}{number}" for number in range(int(count))] if count else [name]
        for name in names:
            self.symbols.pop(name, None)
        self.lines.append(f"u64 {', '.join(map(c_name, names))};")

    def variable(self, variable):
        name = c_name(variable.name)
        if variable.space == "shared":
            self.symbols[variable.name] = (
                str(self.shared_size) if variable.size else "STATIC_SHARED"
            )
            self.shared_size += -(-variable.size // 16) * 16
            return
        self.symbols[variable.name] = f"(u64){name}"
        if variable.space in ("local", "param"):
            self.lines.append(f"{variable.declaration()};")
            return
        items = re.findall(r"[-\w$]+", (variable.initial or "0").replace("generic", ""))
        values = ", ".join(self.symbols.get(item) or literal(item) for item in items)
        self.lines.append(f"static {variable.declaration()} = {{{values}}};")
        if not self.depth:
            self.globals.append(f'{{"{variable.name}", {name}, {variable.size}}},')

    def source(self):
        return "\n".join(
            [
                '#include "prelude.h"',
                f"#define STATIC_SHARED {self.shared_size}",
                *self.lines,
                "static const struct KernelInfo kernels[] = {",
                *self.kernels,
                "{0}};",
                "static const struct GlobalInfo globals[] = {",
                *self.globals,
                "{0}};",
                "const struct ModuleInfo module = {kernels, globals, STATIC_SHARED};\n",
            ]
        )


def main(ptx_path, library_path):
    try:
        source = Module(ptx_path.read_text()).source()
    except Unsupported as error:
        sys.exit(f"cuda-standin: {ptx_path}: no translation for: {error}")
    c_path = ptx_path.with_suffix(".c")
    c_path.write_text(source)
    options = [*FLAGS.split(), *EXACT.split(), f"-I{HERE}", "-pipe"]
    sys.exit(subprocess.call(["gcc", *options, c_path, "-o", library_path, "-lm"]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
