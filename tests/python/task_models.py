"""Tiny models of each task, whose answers vary from text to text, and ways to watch them."""

import contextlib
import copy
import json
import random
from unittest import mock

import torch
import transformers
from PIL import Image
from torch import nn
from trained_models import SIZE, command

import dyt
from dyt.trained.fitting.front_end import FrontEnd

WORDS = [consonant + vowel for consonant in "bdfgklmn" for vowel in "aeiou"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS]
PAD, _, CLS, SEP = range(4)
ENCODER = SIZE | {"vocab_size": len(TOKENS), "num_hidden_layers": 1, "pad_token_id": PAD}
ENCODER |= {"max_position_embeddings": 32, "initializer_range": 0.3}


def tokenizer(**options):
    """It opens and ends a text, gives a pair its token types, and splits "bas" in two."""
    return transformers.BertTokenizer({token: i for i, token in enumerate(TOKENS)}, **options)


def texts(count, seed=0, fewest=4, most=9, words=WORDS):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(fewest, most))) for _ in range(count)]


def encoded(*columns, **options):
    return dict(tokenizer()(*columns, padding=True, return_tensors="pt", **options))


def bert(head="Model", labels=(), **settings):
    torch.manual_seed(0)
    names = {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.BertConfig(**ENCODER | names | settings)
    return getattr(transformers, f"Bert{head}")(config).eval()


@torch.no_grad()
def classifier(labels, *columns, **settings):
    """Its logits are centred on these texts, so that it gives every class."""
    model = bert("ForSequenceClassification", labels, **settings)
    model.classifier.bias -= model(**encoded(*columns)).logits.mean(dim=0)
    return model


def gpt2(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(TOKENS), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**sizes | settings, bos_token_id=CLS, eos_token_id=SEP)
    return transformers.GPT2LMHeadModel(config).eval()


def with_curves(original, batch, **options):
    """No linear layer is refitted, so a test can set a DyT's values by hand."""
    with mock.patch.object(FrontEnd, "streams", return_value=[]):
        return dyt.calibrate(copy.deepcopy(original), [dict(batch)], method="curve", **options)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def both_saved(folder, model, original, processor=None):
    """The arguments with which a command takes the two."""
    processor = processor or tokenizer()
    saved(folder / "converted", model, processor), saved(folder / "original", original, processor)
    return [folder / "converted", "--original", folder / "original"]


def table(path, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    path.write_text("\n".join(map(json.dumps, rows)))
    return ["--data", path]


def pictures(folder, count):
    folder.mkdir()
    colours = torch.randint(255, [count, 2, 2, 3], generator=torch.Generator().manual_seed(0))
    made = [Image.fromarray(each).resize((16, 16)) for each in colours.byte().numpy()]
    for number, picture in enumerate(made):
        picture.save(folder / f"{number}.png")
    return made


def report(*arguments):
    """The JSON of `dyt eval` or `dyt export`, whose exit status must follow its verdict."""
    result = command(*arguments, "--json")
    assert result.exit_code in (0, 3), result.output
    found = json.loads(result.stdout)
    assert (result.exit_code == 3) == (found["verdict"] == "poor")
    return found


def divergence(ours, theirs):
    """The mean over examples, from their probabilities."""
    return (theirs * (theirs / ours).log()).sum(dim=-1).mean().item()


@contextlib.contextmanager
def lookups(size=None):
    """Gathers each row of indices that a table of this size is given, without its padding."""
    rows = []

    def see(module, arguments):
        if isinstance(module, nn.Embedding) and module.num_embeddings == (size or len(TOKENS)):
            given = arguments[0]
            if type(given) is torch.Tensor and not given.is_meta:  # and so not traced
                rows.extend(tuple(filter(None, row)) for row in torch.atleast_2d(given).tolist())

    with nn.modules.module.register_module_forward_pre_hook(see):
        yield rows
