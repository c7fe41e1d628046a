"""Give an exported program the names and the description that its ONNX file shows."""

import json
from typing import Any

import torch as th


def onnx_bytes(program: th.export.ExportedProgram, description: dict[str, Any]) -> bytes:
    """:param description: The metadata. Its "inputs" and "outputs" each have a "name", in the program's order."""
    import onnx

    names = [entry["name"] for entry in (*description["inputs"], *description["outputs"])]
    prefix = "policy:"
    while any(name.startswith(prefix) for name in names):
        prefix += ":"
    exported: Any = th.onnx.export(program, dynamo=True, verbose=False)
    # The graph's own values move aside, so that none of them can have a public name.
    model = onnx.compose.add_prefix(exported.model_proto, prefix, rename_functions=False)
    for node in model.graph.node:
        del node.metadata_props[:]  # They hold the paths of this machine.
    for index, (value, name) in enumerate(zip([*model.graph.input, *model.graph.output], names, strict=True)):
        if index < len(model.graph.input):
            model.graph.node.insert(0, onnx.helper.make_node("Identity", [name], [value.name]))
        else:
            model.graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
        value.name, value.type.tensor_type.shape.dim[0].dim_param = name, "batch"
    onnx.helper.set_model_props(
        model, {key: value if isinstance(value, str) else json.dumps(value) for key, value in description.items()}
    )
    return model.SerializeToString()
