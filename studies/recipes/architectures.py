"""The models, as their libraries build and initialise them, at a given width and depth."""

from __future__ import annotations

from typing import Any

import torch
from corpora import CLASSES, SIDE, WINDOW
from torch import nn

_BYTES = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}


def _heads(width: int) -> int:
    return max(4, width // 64)


# Each library takes seconds to import, so a study imports only its own.
def _from_timm(name: str, **settings: Any) -> nn.Module:
    import timm.models

    model: nn.Module = getattr(timm.models, name)(in_chans=1, num_classes=CLASSES, **settings)
    return model


def _from_transformers(auto: str, kind: str, width: int, depth: int, **settings: Any) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=_heads(width),
        **settings,
    )
    model: nn.Module = getattr(transformers, f"AutoModelFor{auto}").from_config(config)
    return model


def vit(width: int, depth: int) -> nn.Module:
    sizes = {"embed_dim": width, "depth": depth, "num_heads": _heads(width)}
    return _from_timm("VisionTransformer", img_size=SIDE, patch_size=7, **sizes)


def convnext(width: int, depth: int) -> nn.Module:
    """Two stages, on 7 x 7 and 3 x 3 places."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    stages = {"hidden_sizes": [width // 2, width], "depths": [depth // 2, depth - depth // 2]}
    config = ConvNextConfig(num_channels=1, num_stages=2, num_labels=CLASSES, **stages)
    # Its norms turn their output channels last, where the convolutions are faster. DyT does not.
    model: nn.Module = ConvNextForImageClassification(config).to(memory_format=torch.channels_last)
    return model


def convnext_tiny(width: int, depth: int) -> nn.Module:
    """ConvNeXt-T at width 768 and depth 18. Its stem is padded, so 28 pixels count as 32."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    few = max(depth // 6, 1)
    stages = {
        "hidden_sizes": [width >> n for n in (3, 2, 1, 0)],
        "depths": [few, few, 3 * few, few],
    }
    config = ConvNextConfig(num_channels=1, num_labels=CLASSES, **stages)
    model: nn.Module = ConvNextForImageClassification(config).to(memory_format=torch.channels_last)
    vars(model.get_submodule("convnext.embeddings.patch_embeddings"))["padding"] = (2, 2)
    return model


def resnet(width: int, depth: int) -> nn.Module:
    from timm.models.resnet import BasicBlock

    channels = (width // 2, width // 2, width, width)
    return _from_timm(
        "ResNet", block=BasicBlock, layers=(depth // 4,) * 4, channels=channels,
        stem_type="deep", stem_width=width // 8,
    )  # fmt: skip


def llama(width: int, depth: int) -> nn.Module:
    inner = {"intermediate_size": width * 11 // 4}
    return _from_transformers("CausalLM", "llama", width, depth, **inner, **_BYTES)


def gpt2(width: int, depth: int) -> nn.Module:
    """Its embeddings are tied to its head."""
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    settings = {"n_positions": WINDOW, "activation_function": "gelu", **dropout}
    return _from_transformers("CausalLM", "gpt2", width, depth, **settings, **_BYTES)


def t5(width: int, depth: int) -> nn.Module:
    """`depth` blocks in the encoder, and as many in the decoder."""
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": width, "d_ff": 4 * width, "d_kv": width // 2, "num_heads": 2}
    config = T5Config(num_layers=depth, dropout_rate=0.0, **sizes, **_BYTES)
    model: nn.Module = T5ForConditionalGeneration(config)
    return model


def dit(width: int, depth: int) -> nn.Module:
    from diffusers import DiTTransformer2DModel

    model: nn.Module = DiTTransformer2DModel(
        num_attention_heads=_heads(width), attention_head_dim=width // _heads(width), in_channels=1,
        num_layers=depth, sample_size=SIDE, patch_size=4, num_embeds_ada_norm=CLASSES,
    )  # fmt: skip
    return model


def wav2vec2(width: int, depth: int) -> nn.Module:
    """A convolutional stem on the waveform, then post-norm blocks."""
    places = ("hidden", "activation", "attention", "feat_proj", "final")
    return _from_transformers(
        "AudioClassification", "wav2vec2", width, depth, intermediate_size=2 * width,
        conv_dim=(32,) * 3, conv_kernel=(48, 4, 4), conv_stride=(24, 4, 4), conv_bias=True,
        feat_extract_norm="layer",
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=4, classifier_proj_size=width,
        num_labels=CLASSES, layerdrop=0.0, mask_time_prob=0.0,
        **{f"{place}_dropout": 0.0 for place in places},
    )  # fmt: skip
