"""Tiny ONNX files as people have them, their data, and an oracle that owes nothing to dyt."""

import json
import os
import subprocess
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnx import helper, numpy_helper
from torch import nn

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("DYT_ONNX", ROOT / "build/native/dyt-onnx")).resolve()
WIDTH, VOCABULARY, LENGTH, SIDE = 32, 64, 12, 16
_SMALL = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2}
_TEXT = {**_SMALL, "vocab_size": VOCABULARY, "max_position_embeddings": 32}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def command(*arguments, **options):
    words = [PROGRAM, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=300, **options)


def record_of(*arguments):
    result = command(*arguments, "--json")
    assert result.returncode in (0, 3), result.stderr
    record = json.loads(result.stdout)
    assert (result.returncode == 3) == (record.get("verdict") == "poor")
    return record


def error_of(*arguments, **options):
    result = command(*arguments, **options)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    line = result.stderr.splitlines()[-1]
    assert line.startswith("dyt-onnx: "), result.stderr
    return line


def texts(count=400, seed=0):
    random = np.random.default_rng(seed)
    mask = np.arange(LENGTH) < random.integers(3, LENGTH + 1, (count, 1))
    ids = random.integers(2, VOCABULARY, (count, LENGTH)) * mask
    ids[:, 0] = 1
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def values(*shape, count=300, seed=0):
    """Their sizes differ, so that no one slope suits them all."""
    random = np.random.default_rng(seed)
    sizes = random.lognormal(0, 0.3, (count, shape[0], *[1] * (len(shape) - 1)))
    return {"x": (random.normal(size=(count, *shape)) * sizes).astype(np.float32)}


def save_data(arrays, folder):
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def run(path, arrays):
    """The first output, in a default session. Other inputs are an empty cache, or made up."""
    session = onnxruntime.InferenceSession(path)
    fixed = session.get_inputs()[0].shape[0]
    count = len(next(iter(arrays.values())))
    rows = fixed if isinstance(fixed, int) else count
    outputs = []
    for start in range(0, count, rows):
        feed = {}
        for each in session.get_inputs():
            if each.name.startswith("past"):
                feed[each.name] = np.zeros((rows, each.shape[1], 0, each.shape[3]), np.float32)
            else:
                feed[each.name] = arrays[each.name][start : start + rows]
                if each.type == "tensor(int32)":
                    feed[each.name] = feed[each.name].astype(np.int32)
        outputs.append(session.run(None, feed)[0])
    return np.concatenate(outputs)


def relative_error(original, converted, arrays):
    return distance(run(original, arrays), run(converted, arrays), arrays)


def distance(theirs, ours, arrays):
    if "attention_mask" in arrays and theirs.ndim == 3:
        theirs, ours = (x[arrays["attention_mask"] != 0] for x in (theirs, ours))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def _seeded(kind, config):
    """With uneven norms and real biases, which a fresh model lacks."""
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * (0.02 if "bias" in name else 0.1))
            elif any(word in name for word in ("wte", "embed", "cls_token")):
                parameter.mul_(8 if parameter.dim() < 4 else 1)
    return model


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class Cached(Text):
    def forward(self, input_ids, attention_mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        seen = past[0].shape[2]
        places = torch.arange(input_ids.shape[1])[None] + seen
        is_visible = torch.arange(attention_mask.shape[1])[None] <= places.T
        mask = torch.where(is_visible & attention_mask[:, None, None].bool(), 0.0, -1e9)
        output = self.model(input_ids, mask, places, cache, use_cache=True)
        return output.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


class Pictures(Text):
    def forward(self, x):
        return self.model(x)[0]


def bert():
    config = transformers.BertConfig(**_TEXT, intermediate_size=64, attn_implementation="eager")
    return Text(_seeded(transformers.BertModel, config))


def gpt2():
    config = transformers.GPT2Config(**_TEXT, **_TOKENS, use_cache=False)
    return Text(_seeded(transformers.GPT2LMHeadModel, config))


def llama():
    sizes = {**_TEXT, **_TOKENS, "intermediate_size": 64, "use_cache": False}
    return Text(_seeded(transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes)))


def dinov2():
    """It has LayerScale."""
    config = transformers.Dinov2Config(**_SMALL, image_size=SIDE, patch_size=4, mlp_ratio=2)
    return Pictures(_seeded(transformers.Dinov2Model, config))


def vit():
    sizes = {**_SMALL, "image_size": SIDE, "patch_size": 4, "intermediate_size": 64}
    config = transformers.ViTConfig(**sizes, num_labels=5)
    return Pictures(_seeded(transformers.ViTForImageClassification, config))


def torch_encoder():
    """Its attention puts the sequence first, and its layers start as copies of one another."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
    return nn.Sequential(encoder).eval()


def export(model, arrays, path, *, dynamo, opset, output="logits", is_dynamic=True, cache=0):
    inputs = {name: torch.from_numpy(x[:4]) for name, x in arrays.items()}
    axes = {
        name: {0: "batch", 1: "tokens"} if x.dim() == 2 else {0: "batch"}
        for name, x in inputs.items()
    }
    outputs = [output]
    for name in (f"{layer}.{part}" for layer in range(cache) for part in ("key", "value")):
        inputs[f"past_key_values.{name}"] = torch.zeros(4, 2, 3, WIDTH // 2)
        axes[f"past_key_values.{name}"] = {0: "batch", 2: "past"}
        inputs["attention_mask"] = torch.ones(4, LENGTH + 3, dtype=torch.long)
        axes["attention_mask"] = {0: "batch", 1: "all_tokens"}
        outputs.append(f"present.{name}")
    dynamic = {"dynamic_shapes": [*axes.values()]} if dynamo else {"dynamic_axes": axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            (Cached(model.model) if cache else model).eval(),
            tuple(inputs.values()),
            path,
            input_names=[*inputs],
            output_names=outputs,
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **(dynamic if is_dynamic else {}),
        )
    return path


def stack(norm="LayerNormalization", opset=17, names=("first", "second", "last"), seed=0):
    """Two pre-norm feed-forward blocks, written by hand. `norm` says how a norm is spelt."""
    random, nodes, constants = np.random.default_rng(seed), [], []

    def constant(array):
        constants.append(numpy_helper.from_array(np.float32(array), f"c{len(constants)}"))
        return constants[-1].name

    def add(op, *inputs, name=None, **attributes):
        output = f"v{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [output], name or f"n{len(nodes)}", **attributes))
        return output

    def normalised(x, name):
        weight, bias = (constant(random.normal(mean, 0.1, WIDTH)) for mean in (1, 0))
        if norm.endswith("Normalization"):
            inputs = (x, weight, bias) if norm == "LayerNormalization" else (x, weight)
            return add(norm, *inputs, name=name, epsilon=1e-5, axis=-1)
        mean = {"axes": [-1]}
        signal = x if norm == "rms by Pow" else add("Sub", x, add("ReduceMean", x, **mean))
        variance = add("ReduceMean", add("Mul", signal, signal), **mean)
        variance = add("Add", constant(1e-5), variance)
        if norm == "rms by Pow":
            y = add("Mul", add("Pow", variance, constant(-0.5), name=name), signal)
        else:  # "centred twice"
            again = add("Sub", x, add("ReduceMean", x, **mean))
            y = add("Mul", again, add("Reciprocal", add("Sqrt", variance, name=name)))
        return add("Add", bias, add("Mul", weight, y))

    x, shared = "x", constant(random.normal(0, 0.1, (2 * WIDTH, WIDTH)))
    for name in names[:-1]:  # One matrix is both layers of both blocks.
        neurons = add("Relu", add("MatMul", normalised(x, name), add("Transpose", shared)))
        x = add("Add", x, add("MatMul", neurons, add("Identity", shared)))
    nodes.append(helper.make_node("Identity", [normalised(x, names[-1])], ["hidden"]))
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "tokens", WIDTH])]
        for name in ("x", "hidden")
    ]
    graph = helper.make_graph(nodes, "stack", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
