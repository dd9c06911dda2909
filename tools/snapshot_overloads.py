"""Record the argument types that tell ATen's overloads apart, for reading TorchScript's text.

    python -m tools.snapshot_overloads

Only overloads that have the same name and as many arguments as another are listed. An oracle test
fails when the committed file is out of date.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

import torch

TABLE = Path(__file__).parents[1] / "engine" / "frontends" / "text" / "overloads.json"


def spelled(type_):
    """As in a printed graph: `Optional[List[int]]` is `int[]?`."""
    if not (wrapped := re.fullmatch(r"(Optional|List)\[(.*)\]", type_)):
        return re.sub(r"\W.*", "", type_)
    return spelled(wrapped[2]) + ("?" if wrapped[1] == "Optional" else "[]")


def snapshot():
    groups = defaultdict(dict)
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        is_for_training = "backward" in name or re.match("_(foreach|fused|amp)_", name)
        if namespace == "aten" and "Tensor" in str(schema) and not is_for_training:
            types = " ".join(spelled(str(argument.type)) for argument in schema.arguments)
            groups[f"{name}/{len(schema.arguments)}"][schema.overload_name or "default"] = types
    rows = [
        f"{json.dumps(key)}: {json.dumps(overloads, sort_keys=True)}"
        for key, overloads in sorted(groups.items())
        if len(overloads) > 1
    ]
    return "{\n" + ",\n".join(rows) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(snapshot())
