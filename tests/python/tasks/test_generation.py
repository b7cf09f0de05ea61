"""A model that writes is scored on what it writes. The oracle is its own `generate`."""

import functools
import json
import math

import carrier_models
import pytest
import soundfile
import torch
import transformers
from task_models import (
    PAD,
    SEP,
    TOKENS,
    both_saved,
    encoded,
    lookups,
    report,
    saved,
    table,
    texts,
    tokenizer,
    with_curves,
)
from torch import nn
from trained_models import build, command, converted

from dyt.data.example import Example
from dyt.tasks.choosing import task_for
from dyt.tasks.encoding import Processing
from dyt.tasks.media import AudioEncoder

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = texts(40)
PREFIXES = {"to_french": "ba ba ", "summary": "nu nu "}
MOST = 12  # tokens that the T5 writes


@pytest.fixture(scope="module")
def t5():
    """A converted model and its original. They write texts of several lengths."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=len(TOKENS), decoder_start_token_id=PAD, eos_token_id=SEP, **sizes
    )
    config.max_position_embeddings = MOST + 4
    config.task_specific_params = {name: {"prefix": text} for name, text in PREFIXES.items()}
    original = transformers.T5ForConditionalGeneration(config).eval()
    original.shared.weight.data *= 0.3  # or it would repeat the token that it has just read
    original.shared.weight.data[SEP] *= 1.5
    inputs = encoded(TEXTS, return_token_type_ids=False)
    return with_curves(original, inputs | {"decoder_input_ids": inputs["input_ids"]}), original


@pytest.fixture(scope="module")
def folders(t5, tmp_path_factory):
    return both_saved(tmp_path_factory.mktemp("t5"), *t5)


def written(model, sources):
    rows = model.generate(**encoded(sources, return_token_type_ids=False), max_new_tokens=MOST)
    return tokenizer().batch_decode(rows, skip_special_tokens=True)


@functools.cache
def edits(a, b):
    if not (a and b):
        return len(a + b)
    return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))


def same_words(ours, theirs):
    pairs = [(tuple(a.split()), tuple(b.split())) for a, b in zip(ours, theirs, strict=True)]
    share = 1 - sum(edits(*pair) for pair in pairs) / sum(max(map(len, pair)) for pair in pairs)
    assert 0 < share < 1
    return share


@pytest.mark.parametrize(("prompt", "prefix"), [("summary", "nu nu "), ("ki ", "ki "), ("", "")])
def test_the_texts_are_those_of_generate_after_the_prompt(t5, folders, tmp_path, prompt, prefix):
    data = table(tmp_path / "data.jsonl", text=TEXTS)
    found = report("eval", *folders, *data, "--prompt", prompt)["text_agreement"]["converted"]
    sources = [prefix + text for text in TEXTS]
    assert found == pytest.approx(same_words(*(written(model, sources) for model in t5)))


def test_a_text_that_has_its_prefix_gets_no_second_one(t5, folders, tmp_path):
    sources = [prefix + text for prefix in PREFIXES.values() for text in TEXTS[:10]] + TEXTS[10:]
    found = report("eval", *folders, *table(tmp_path / "data.jsonl", text=sources))
    wanted = same_words(*(written(model, sources) for model in t5))
    assert found["text_agreement"]["converted"] == pytest.approx(wanted)


def test_with_no_data_it_is_fitted_on_its_prefixes_and_never_praised(folders, tmp_path):
    with lookups() as rows:
        _, record = converted(folders[-1], tmp_path / "out", "--steps", 0, "--method", "curve")
    # Only the encoder's rows are so long.
    starts = {tokenizer().decode(row[1:3]) + " " for row in rows if len(row) > MOST + 1}
    assert starts == set(PREFIXES.values())
    assert record["quality"]["calibrated"]["measure"] == "text_agreement"
    assert record["verdict"] in ("undecided", "poor")


def test_the_report_shows_what_both_models_wrote(t5, folders, tmp_path):
    data = table(tmp_path / "data.jsonl", text=TEXTS[:3])
    printed = command("eval", *folders, *data, "--prompt", "").stdout
    for source, ours, theirs in zip(TEXTS, *(written(m, TEXTS[:3]) for m in t5), strict=False):
        lines = [source, "original:", theirs, "converted:", ours]
        assert " ".join(" ".join(lines).split()) in " ".join(printed.split())


@torch.no_grad()
def test_with_labels_it_has_the_perplexity_of_its_own_loss(t5, folders, tmp_path):
    targets = texts(40, seed=1)
    data = [*table(tmp_path / "data.jsonl", text=TEXTS, target=targets), "--label", "target"]
    found = report("eval", *folders, *data)["perplexity"]
    labels = encoded(targets)["input_ids"]
    inputs = encoded(TEXTS, return_token_type_ids=False)
    inputs["labels"] = labels.masked_fill(labels == PAD, -100)
    wanted = [math.exp(model(**inputs).loss) for model in t5]
    assert [found["converted"], found["original"]] == pytest.approx(wanted, rel=1e-4)


class ForwardOnly(nn.Module):
    """As an exported file is."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, decoder_input_ids, **_):
        return {"logits": self.model(input_ids, attention_mask, decoder_input_ids).logits}


@torch.no_grad()
@pytest.mark.parametrize("order", [1, -1], ids=["ends sooner", "goes on"])
def test_a_model_with_only_a_forward_pass_writes_what_generate_would(t5, order):
    model, original = t5[::order]
    words = tokenizer()
    task = task_for(original, Processing("text", words, decoder=words, token_limit=16))
    (batch,) = task.batches([Example((text,)) for text in TEXTS])
    sources = [str(example) for example in batch.examples]
    ours, theirs = written(model, sources), written(original, sources)
    assert same_words(ours, theirs) < 0.9
    assert task.answer(ForwardOnly(model), batch).texts == ours


def recordings(folder, count, length):
    (folder := folder / "data").mkdir()
    tones = [0.5 * torch.sin(torch.arange(length) * (i + 1) / 5).numpy() for i in range(count)]
    for number, tone in enumerate(tones):
        soundfile.write(folder / f"{number}.wav", tone, 16000, "FLOAT")
    return tones, ["--data", folder]


def test_whisper_is_scored_on_its_transcripts(tmp_path):
    settings = carrier_models.original("whisper").config.to_dict()
    settings |= {"vocab_size": len(TOKENS), "max_target_positions": MOST + 4, "init_std": 0.3}
    original = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**settings))
    # A second of sound makes the 16 frames that the model takes.
    extractor = transformers.WhisperFeatureExtractor(8, hop_length=1000, chunk_length=1, n_fft=1000)
    sounds, data = recordings(tmp_path, 6, 8000)
    inputs = extractor(sounds, sampling_rate=16000, return_tensors="pt")
    ids = original.eval().generate(**inputs, max_new_tokens=MOST)
    models = with_curves(original, {**inputs, "decoder_input_ids": ids}), original
    arguments = both_saved(tmp_path, *models, extractor)
    saved(arguments[-1], tokenizer())
    rows = (model.generate(**inputs, max_new_tokens=MOST) for model in models)
    wanted = same_words(*(tokenizer().batch_decode(x, skip_special_tokens=True) for x in rows))
    found = report("eval", *arguments, *data)
    assert found["text_agreement"]["converted"] == pytest.approx(wanted)


def test_short_clips_are_also_fitted_on_joined_and_are_never_scored_so(tmp_path):
    extractor = transformers.WhisperFeatureExtractor(8, hop_length=1000, chunk_length=2, n_fft=1000)
    recordings(tmp_path, 6, 4000)
    examples = [Example(file=file) for file in sorted((tmp_path / "data").iterdir())]
    encoder = AudioEncoder(nn.Linear(1, 1), Processing("audio", extractor))

    def loud_frames(**options):
        features = (x.inputs["input_features"][0] for x in encoder.batches(examples, **options))
        return [int((x.amax(dim=0) > x.min()).sum()) for x in features]

    alone, fitted = loud_frames(), loud_frames(to_fit=True)
    assert fitted[::2] == alone
    assert min(fitted[1::2]) > 3 * max(alone)


def test_a_ctc_model_is_scored_on_the_transcripts_of_its_pipeline(tmp_path):
    original, extractor = build("wav2vec2")
    letters = ["<pad>", "<unk>", "|", *"abcdefghijklmnopqrstuvwxyz012"]
    (tmp_path / "vocab.json").write_text(json.dumps({c: i for i, c in enumerate(letters)}))
    words = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    original.lm_head.weight.data[:3] *= torch.tensor([[2], [0], [3]])  # blanks, and short words
    sounds, data = recordings(tmp_path, 6, 8000)
    inputs = extractor(sounds, sampling_rate=16000, return_tensors="pt")
    models = with_curves(original, inputs), original
    arguments = both_saved(tmp_path, *models, transformers.Wav2Vec2Processor(extractor, words))
    parts = {"tokenizer": words, "feature_extractor": extractor, "device": "cpu"}
    readers = (transformers.pipeline("automatic-speech-recognition", m, **parts) for m in models)
    wanted = same_words(*([x["text"] for x in reader(sounds)] for reader in readers))
    found = report("eval", *arguments, *data)
    assert found["text_agreement"]["converted"] == pytest.approx(wanted)
