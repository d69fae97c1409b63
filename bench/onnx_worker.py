"""ONNX Runtime's worker for `peers.py`: its WebGPU provider, with the inputs on the GPU."""

import numpy as np
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper
from protocol import Floats, Work, serve


def nodes(op: str, inputs: list[Floats]) -> list[NodeProto] | None:
    """They make `out` of `a`, `b` and `c`."""
    node, names = helper.make_node, list("abc"[: len(inputs)])
    match op:
        case "matmul":
            return [node("MatMul", names, ["out"])]
        case "convolution":
            groups = inputs[0].shape[1] // inputs[1].shape[1]
            return [node("Conv", names, ["out"], pads=[1] * 4, group=groups)]
        case "attention":
            scale = numpy_helper.from_array(np.array(inputs[0].shape[-1] ** -0.5, np.float32))
            return [
                node("Constant", [], ["scale"], value=scale),
                node("Mul", ["a", "scale"], ["queries"]),
                node("Transpose", ["b"], ["keys"], perm=[0, 1, 3, 2]),
                node("MatMul", ["queries", "keys"], ["scores"]),
                node("Softmax", ["scores"], ["weights"]),
                node("MatMul", ["weights", "c"], ["out"]),
            ]
        case "softmax":
            return [node("Softmax", names, ["out"])]
        case "layer_norm":
            return [node("LayerNormalization", names, ["out"])]
    return None


def prepare(op: str, inputs: list[Floats]) -> Work | None:
    if (work := nodes(op, inputs)) is None:
        return None
    # Initializers are uploaded once. Folding them would do the work on the CPU, so that is off.
    given = [numpy_helper.from_array(it, name) for it, name in zip(inputs, "abc", strict=False)]
    out = helper.make_tensor_value_info("out", TensorProto.FLOAT, None)
    graph = helper.make_graph(work, op, [], [out], given)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        providers=["WebGpuExecutionProvider"],
        disabled_optimizers=["ConstantFolding", "TransposeOptimizer"],
    )
    return lambda: session.run(None, {})[0]


if __name__ == "__main__":
    serve(prepare)
