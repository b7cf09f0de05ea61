"""Small models for the tests of probing and distilling, in memory and saved as users have them."""

import json
import random
import re

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from typer.testing import CliRunner

from dyt.cli import app

WORDS = re.findall(
    r"\S+", "the a of river town king ship rain light dog is was runs sees <b>& $x^$"
)
SIZE = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


class Stack(nn.Module):
    def __init__(self, norm=nn.LayerNorm, width=16, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.norms = nn.ModuleList(norm(width) for _ in range(depth))
        self.linears = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        for parameter in self.norms.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)

    def forward(self, x, attention_mask=None):
        for norm, linear in zip(self.norms, self.linears, strict=True):
            x = x + linear(norm(x)).relu()
        return x


class Experts(nn.Module):
    """The sign of a token's first value picks its expert."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.LayerNorm(16) for _ in range(2))

    def forward(self, x, attention_mask=None):
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (chosen := (x[..., 0] > 0) == number).any():
                y[chosen] = expert(x[chosen])
        return y


def batches(count=4, seed=0, width=16):
    generator = torch.Generator().manual_seed(seed)
    return [{"x": 3 * torch.randn(4, 12, width, generator=generator) + 1} for _ in range(count)]


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(4, 12))) for _ in range(count)]


def tokenizer(opening=False):
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[BOS]", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if opening:
        core.post_processor = processors.TemplateProcessing("[BOS] $A", None, [("[BOS]", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", bos_token="[BOS]"
    )


def build(family, vocabulary=32):
    """A model and its preprocessor."""
    torch.manual_seed(0)
    t = transformers
    text = {"vocab_size": vocabulary, "max_position_embeddings": 32, "num_hidden_layers": 1, **SIZE}
    if family == "bert":
        return t.BertModel(t.BertConfig(**text)).eval(), tokenizer(opening=True)
    if family == "llama":
        config = t.LlamaConfig(**text, initializer_range=0.2)
        return t.LlamaForCausalLM(config).eval(), tokenizer(opening=True)
    if family == "t5":
        config = t.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
        return t.T5ForConditionalGeneration(config).eval(), tokenizer()
    if family == "vit":
        config = t.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, num_labels=3, **SIZE)
        processor = t.ViTImageProcessor(size={"height": 16, "width": 16})
        return t.ViTForImageClassification(config).eval(), processor
    config = t.Wav2Vec2Config(
        num_hidden_layers=1,
        conv_dim=(8, 8),
        conv_kernel=(40, 8),
        conv_stride=(20, 8),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **SIZE,
    )
    return t.Wav2Vec2ForCTC(config).eval(), t.Wav2Vec2FeatureExtractor()


def save(family, folder):
    for part in build(family):
        part.save_pretrained(folder)
    return folder


def command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def converted(source, out, *options):
    """The result and the record of a conversion, whose exit status must follow its verdict."""
    minutes = [] if {"--minutes", "--steps"} & set(options) else ["--minutes", 0]
    result = command("convert", source, "-o", out, *minutes, *options)
    assert result.exit_code in (0, 3), result.output
    record = json.loads((out / "conversion.json").read_text())
    assert (result.exit_code == 3) == (record["verdict"] == "poor")
    return result, record


def error_line(result):
    """The message of a command that failed cleanly."""
    assert result.exit_code == 1, result.output
    assert isinstance(result.exception, SystemExit)
    assert result.stdout == ""
    lines = [line for line in result.stderr.splitlines() if line.startswith("dyt: ")]
    assert lines == result.stderr.splitlines()[-1:]
    assert "DYT_TRACEBACK" not in lines[0]
    return lines[0]
