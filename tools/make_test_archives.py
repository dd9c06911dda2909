"""Write the small archives that `make test` loads, with PyTorch's answers beside them.

    python -m tools.make_test_archives [NAME...]

Each case of `tools.small_models` gives NAME.pt2, perhaps NAME.core.pt2 (decomposed), and NAME.json,
which lists consecutive calls of the eager module.
"""

import copy
import dataclasses
import io
import json
import re
import sys
import zipfile
from pathlib import Path

import torch

from tools.small_models import CASES

FOLDER = Path(__file__).parents[1] / "tests/engine/frontends/pt2/archives"
# These stay as PyTorch wrote them, aligned and uncompressed. The others are deflated, to be small.
UNTOUCHED = ("layers", "layouts")


def encode(item, is_output=False):
    """JSON for a value, in the structure that Anabranch takes or gives for it."""
    if isinstance(item, torch.Tensor):
        data = item.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return {
            "dtype": str(item.dtype).removeprefix("torch."),
            "shape": list(item.shape),
            "bytes": bytes(data.view(torch.uint8).tolist()).hex(),
        }
    if dataclasses.is_dataclass(item):
        item = {name: field for name, field in vars(item).items() if field is not None}
    elif is_output and hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, dict):
        return {"dict": [[key, encode(part, is_output)] for key, part in item.items()]}
    if isinstance(item, list | tuple):
        kind = "list" if isinstance(item, list) else "tuple"
        return {kind: [encode(part, is_output) for part in item]}
    return item


def save(program, path):
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            if trace := node.meta.get("stack_trace"):  # It has this machine's folders.
                node.meta["stack_trace"] = re.sub(
                    r'File "[^"]*/(torch|tools)/', r'File "\1/', trace
                )
            node.meta.pop("from_node", None)
    program.example_inputs = None
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    if path.stem in UNTOUCHED:
        path.write_bytes(buffer.getvalue())
        return
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), old.read(name), zipfile.ZIP_DEFLATED, 9)


def make(name, folder):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    case = CASES[name]()
    torch.set_default_dtype(case.default_dtype)
    program = torch.export.export(
        case.module.eval(),
        copy.deepcopy(case.calls[0]),
        case.keywords,
        dynamic_shapes=case.dynamic_shapes,
        strict=case.strict,
    )
    save(program, folder / f"{name}.pt2")
    if case.also_decomposed:
        save(program.run_decompositions(), folder / f"{name}.core.pt2")
    calls = []
    for args in case.calls:
        call = {"args": encode(args), "kwargs": encode(case.keywords)}
        with torch.no_grad():
            call["result"] = encode(case.module(*args, **case.keywords), is_output=True)
        if encode(args) != call["args"]:
            call["args_after"] = encode(args)
        calls.append(call)
    (folder / f"{name}.json").write_text(json.dumps(calls, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or CASES:
        make(name, FOLDER)
