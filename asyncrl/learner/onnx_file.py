"""Convert an exported program to ONNX, and run such a file."""

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from asyncrl.checks import import_extra, require_extra

# A scale of exactly 0 would abort the process.
_NO_NOISE = {"RandomNormal": {"scale": 1e-30}, "RandomUniform": {"low": 0.5, "high": 0.5}}


def require_onnx() -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx")


def to_onnx(program: Any, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    with _quietly():
        converted: Any = torch.onnx.export(
            program, input_names=inputs, output_names=outputs, dynamo=True, verbose=False
        )
    model = converted.model_proto
    graph = model.graph
    for part in [graph, *graph.node, *graph.value_info, *graph.input, *graph.output]:
        del part.metadata_props[:]  # They hold tracebacks, with this machine's paths.
    del graph.value_info[:]
    for value in [*graph.input, *graph.output]:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model.SerializeToString()


def noiseless_runner(content: bytes) -> Callable[[dict[str, Any]], list[Any]]:
    """Runs the file with each random number fixed at its median, so that it can be compared."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or the import starts reporting usage.
    onnx, runtime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    model = onnx.load_from_string(content)
    for node in model.graph.node:
        if fixed := _NO_NOISE.get(node.op_type.removesuffix("Like")):
            kept = [x for x in node.attribute if x.name not in fixed]
            del node.attribute[:]
            node.attribute.extend([*kept, *map(onnx.helper.make_attribute, fixed, fixed.values())])
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converter logs each of its passes, and warns of libraries that no policy uses."""
    with contextlib.ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
