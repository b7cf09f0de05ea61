"""Tiny models whose tokens differ in scale, as a trained model's do."""

import copy
import functools

import torch
import transformers as t
from torch import nn

import dyt

VOCABULARY, POSITIONS = 96, 48
_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_SIZE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
_SIZE |= {"num_hidden_layers": 2}
_DECODER = _TEXT | _SIZE | {"max_position_embeddings": POSITIONS}
_PICTURE = _SIZE | {"image_size": 16, "patch_size": 4}
_SPEECH = _TEXT | {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 8}
_SPEECH |= {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
for _part in ("encoder", "decoder"):
    _SPEECH |= {f"{_part}_layers": 1, f"{_part}_attention_heads": 2, f"{_part}_ffn_dim": 64}
BUILDERS = {
    "gpt2": lambda: t.GPT2LMHeadModel(
        t.GPT2Config(n_embd=64, n_layer=2, n_head=2, n_positions=POSITIONS, **_TEXT)
    ),
    "llama": lambda: t.LlamaForCausalLM(t.LlamaConfig(**_DECODER, tie_word_embeddings=True)),
    "neox": lambda: t.GPTNeoXForCausalLM(t.GPTNeoXConfig(**_DECODER)),
    "gemma": lambda: t.GemmaForCausalLM(
        t.GemmaConfig(**_DECODER, num_key_value_heads=2, head_dim=32)
    ),
    "t5": lambda: t.T5ForConditionalGeneration(
        t.T5Config(d_model=64, d_ff=128, d_kv=32, num_layers=1, num_heads=2, **_TEXT)
    ),
    "whisper": lambda: t.WhisperForConditionalGeneration(t.WhisperConfig(**_SPEECH)),
    "vit": lambda: t.ViTForImageClassification(t.ViTConfig(**_PICTURE, num_labels=8)),
    "dinov2": lambda: t.Dinov2Model(t.Dinov2Config(**_PICTURE, layerscale_value=0.5)),
    "torch": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, norm_first=True),
        2,
        nn.LayerNorm(64),
        enable_nested_tensor=False,
    ),
    "bert": lambda: t.BertModel(t.BertConfig(**_DECODER)),
    "qwen3": lambda: t.Qwen3ForCausalLM(
        t.Qwen3Config(**_DECODER, num_key_value_heads=2, head_dim=32)
    ),
}


@functools.cache
@torch.no_grad()
def _original(family):
    torch.manual_seed(0)
    model = BUILDERS[family]().eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter += (0.02 if "bias" in name else 0.2) * torch.randn_like(parameter)
        elif len(parameter) == VOCABULARY and family != "t5":
            parameter *= 5 * (0.3 * torch.randn(VOCABULARY, 1)).exp()
    return model


def original(family):
    return copy.deepcopy(_original(family))


def batches(family, count=4, seed=0, length=24):
    random = torch.Generator().manual_seed(seed)

    def ids():
        return torch.randint(1, VOCABULARY, (16, length), generator=random)

    def values(*shape):
        scales = (0.3 * torch.randn(*shape[:2], *[1] * (len(shape) - 2), generator=random)).exp()
        return scales * torch.randn(shape, generator=random)

    makers = {
        "t5": lambda: {"input_ids": ids(), "decoder_input_ids": ids()[:, 1:]},
        "whisper": lambda: {"input_features": values(16, 8, 16), "decoder_input_ids": ids()},
        "vit": lambda: {"pixel_values": values(16, 3, 16, 16)},
        "dinov2": lambda: {"pixel_values": values(16, 3, 16, 16)},
        "torch": lambda: {"src": values(16, length, 64)},
    }
    return [makers.get(family, lambda: {"input_ids": ids()})() for _ in range(count)]


@functools.cache
def _converted(family, dtype):
    return dyt.calibrate(original(family), batches(family), method="carrier", dtype=dtype)


def converted(family, dtype=None):
    return copy.deepcopy(_converted(family, dtype))


def decoder_of(model):
    """The matrix that takes the first pre-norm stream back to the original's basis."""
    encode = next(b for name, b in model.named_buffers() if name.endswith("encode"))
    return torch.linalg.pinv(encode.double(), rtol=1e-5).float()


def normalised(layer, x, decode):
    """What a DyT makes of the stream, in the original's basis and before any weight or bias."""
    gain = layer.weight[0]  # The other channels' weights differ only to spread their rounding.
    return gain * (layer.alpha * x + layer.shift).tanh() @ decode.T


@torch.no_grad()
def outputs(model, batch):
    output = model(**batch)
    return (output if isinstance(output, torch.Tensor) else output[0]).float()


def error(model, family, batch=None):
    """From the original's output on new data, as a share of that output's size."""
    batch = batch or batches(family, 1, seed=1)[0]
    ours, theirs = outputs(model, batch), outputs(_original(family), batch)
    real = batch["attention_mask"].bool() if "attention_mask" in batch else slice(None)
    return float((ours - theirs)[real].norm() / theirs[real].norm())
