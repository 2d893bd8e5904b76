"""A stock model exported to ONNX Runtime and to OpenVINO, each with the optimisations that its manual recommends."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Inputs = dict[str, np.ndarray]
Runtime = Callable[[Inputs], np.ndarray]
INPUT_NAMES = ["input_ids", "attention_mask", "token_type_ids"]


class _FirstOutput(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]


class Exports:
    """Each export is made once, in `folder`. `samples` are padded batches, on which OpenVINO calibrates int8."""

    def __init__(self, load: Callable[..., Any], samples: Sequence[Inputs], folder: Path) -> None:
        self._load, self._samples, self._folder = load, samples, folder
        self._example = tuple(torch.from_numpy(samples[0][name]) for name in INPUT_NAMES)

    @functools.cached_property
    def _fused_onnx(self) -> Path:
        from onnxruntime.transformers import optimizer

        model, plain = self._load(attn_implementation="eager"), self._folder / "plain.onnx"
        axes = {name: {0: "batch", 1: "length"} for name in INPUT_NAMES}
        with warnings.catch_warnings(action="ignore"):
            exported = _FirstOutput(model).eval()
            torch.onnx.export(exported, self._example, plain, input_names=INPUT_NAMES, dynamic_axes=axes, dynamo=False)
        sizes = {"num_heads": model.config.num_attention_heads, "hidden_size": model.config.hidden_size}
        optimizer.optimize_model(str(plain), "bert", **sizes).save_model_to_file(str(self._folder / "fused.onnx"))
        return self._folder / "fused.onnx"

    def onnx_runtime(self, precision: str) -> Runtime:
        import onnx
        import onnxruntime
        from onnxruntime.quantization import quantize_dynamic

        if precision == "bf16":
            raise RuntimeError("it has no bf16 products on x86")
        path = self._fused_onnx if precision == "fp32" else self._folder / "int8.onnx"
        if not path.exists():  # Seven bits keep its sums from saturating without VNNI, at the same speed.
            defaults = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(self._fused_onnx, path, per_channel=True, reduce_range=True, extra_options=defaults)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options)
        return lambda inputs: session.run(None, inputs)[0]

    @functools.cached_property
    def _openvino_model(self) -> Any:
        with warnings.catch_warnings(action="ignore"):
            shapes = [(name, [-1, -1]) for name in INPUT_NAMES]
            return _openvino().convert_model(
                _FirstOutput(self._load()).eval(), example_input=self._example, input=shapes
            )

    @functools.cached_property
    def _openvino_int8(self) -> Any:
        model = self._openvino_model
        import nncf

        samples = nncf.Dataset(self._samples)
        return nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(self._samples))

    def openvino(self, precision: str) -> Runtime:
        core, threads = _openvino().Core(), torch.get_num_threads()
        if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise RuntimeError("it has no bf16 on this processor")
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
        settings["ENABLE_CPU_PINNING"] = False  # That would outlast its turn, and slow the others.
        if precision != "int8":
            settings["INFERENCE_PRECISION_HINT"] = "bf16" if precision == "bf16" else "f32"
        model = self._openvino_int8 if precision == "int8" else self._openvino_model
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _openvino() -> Any:
    os.environ.setdefault("CI", "true")  # It and NNCF then send no usage statistics.
    import openvino

    return openvino
