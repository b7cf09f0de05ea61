"""`dyt eval` gives each task's own measure. The oracles read both models as their users do."""

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from sentence_transformers import CrossEncoder
from task_models import (
    TOKENS,
    WORDS,
    bert,
    both_saved,
    classifier,
    divergence,
    encoded,
    pictures,
    report,
    table,
    texts,
    tokenizer,
    with_curves,
)
from trained_models import SIZE, command, error_line

from dyt._core.measures import TITLES

pytestmark = pytest.mark.filterwarnings("ignore")

FIRST, SECOND = texts(40), texts(40, seed=1)
CLASSES = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def scored(folder, original, **columns):
    """The converted model and its original, and each measure of the former."""
    model = with_curves(original, encoded(*columns.values()))
    data = [*table(folder / "data.jsonl", **columns), "--column", ",".join(columns)]
    found = report("eval", *both_saved(folder, model, original), *data)
    assert found["examples"] == 40
    measures = (name for name in found if name in TITLES)
    return (model, original), {name: found[name]["converted"] for name in measures}


def pipeline(task, model, **options):
    return transformers.pipeline(task, model, tokenizer=tokenizer(), device="cpu", **options)


def odds(answers, key="label"):
    return torch.tensor([[x["score"] for x in sorted(a, key=lambda x: x[key])] for a in answers])


def agreement(ours, theirs):
    return (ours.argmax(1) == theirs.argmax(1)).float().mean().item()


def f1(ours, theirs):
    assert 0 < len(ours & theirs) < len(ours | theirs)
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


@pytest.mark.parametrize("columns", [{"text": FIRST}, {"text": FIRST, "text_pair": SECOND}])
def test_a_classifier_is_scored_on_its_texts_or_pairs_as_its_pipeline_reads_them(tmp_path, columns):
    models, found = scored(tmp_path, classifier(CLASSES, *columns.values()), **columns)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    ours, theirs = (odds(pipeline("text-classification", m, top_k=None)(rows)) for m in models)
    same = agreement(ours, theirs)
    chance = int(torch.dot(*(x.argmax(1).bincount(minlength=3) for x in (ours, theirs)))) / 40**2
    assert chance < same < 1
    wanted = {"divergence": divergence(ours, theirs), "agreement": same}
    assert found == pytest.approx(wanted | {"kappa": (same - chance) / (1 - chance)}, abs=1e-5)


def test_a_classifier_with_several_labels_has_their_f1(tmp_path):
    original = classifier(CLASSES, FIRST, problem_type="multi_label_classification")
    models, found = scored(tmp_path, original, text=FIRST)
    answers = (odds(pipeline("text-classification", m, top_k=None)(FIRST)) for m in models)
    labels = ({*map(tuple, (answer > 0.5).nonzero().tolist())} for answer in answers)
    assert next(iter(found.items())) == ("label_f1", pytest.approx(f1(*labels)))


def test_a_reranker_has_the_rank_correlation_of_its_scores_for_pairs(tmp_path):
    original = classifier(["score"], FIRST, SECOND, sentence_transformers={"version": "6"})
    _, found = scored(tmp_path, original, query=FIRST, passage=SECOND)
    ours, theirs = (
        CrossEncoder(str(tmp_path / name), trust_remote_code=True, device="cpu").predict(
            list(zip(FIRST, SECOND, strict=True))
        )
        for name in ("converted", "original")
    )
    wanted = scipy.stats.spearmanr(ours, theirs)[0]
    assert next(iter(found.items())) == ("rank_correlation", pytest.approx(wanted))


def test_a_taggers_entities_are_those_of_each_words_first_token(tmp_path):
    original = bert("ForTokenClassification", ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])
    plurals = texts(40, words=[*WORDS, *(f"{word}s" for word in WORDS)])
    models, found = scored(tmp_path, original, text=plurals)
    answers = (pipeline("ner", model, aggregation_strategy="first")(plurals) for model in models)
    entities = (
        {(i, x["start"], x["end"], x["entity_group"]) for i, row in enumerate(rows) for x in row}
        for rows in answers
    )
    assert next(iter(found.items())) == ("entity_f1", pytest.approx(f1(*entities)))


def test_an_answer_is_the_likeliest_span_of_the_passage_or_none(tmp_path):
    models, found = scored(tmp_path, bert("ForQuestionAnswering"), question=FIRST, context=SECOND)

    def answer(model, question, passage):
        batch = encoded(question, passage)
        (starts,), (ends,) = model(**batch).to_tuple()
        *places, _ = batch["token_type_ids"][0].nonzero().flatten().tolist()
        spans = [(0, 0), *((i, j) for i in places for j in places if i <= j)]
        first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        return set(range(first, last + 1))

    pairs = ([answer(m, *pair) for m in models] for pair in zip(FIRST, SECOND, strict=True))
    wanted = np.mean([2 * len(a & b) / (len(a) + len(b)) for a, b in pairs])
    assert wanted < 1
    assert next(iter(found.items())) == ("span_f1", pytest.approx(wanted))


def test_a_masked_language_model_is_scored_at_the_masks_alone(tmp_path):
    gaps = [f"{before} [MASK] {after}" for before, after in zip(FIRST, SECOND, strict=True)]
    models, found = scored(tmp_path, bert("ForMaskedLM"), text=gaps)
    fillers = (pipeline("fill-mask", model, top_k=len(TOKENS)) for model in models)
    ours, theirs = (odds(filler(gaps), "token") for filler in fillers)
    assert found["divergence"] == pytest.approx(divergence(ours, theirs), abs=1e-5)
    assert found["agreement"] == pytest.approx(agreement(ours, theirs))


def test_a_bare_bert_is_scored_on_its_mean_and_on_its_class_token(tmp_path):
    models, found = scored(tmp_path, bert(), text=FIRST)
    ours, theirs = (pipeline("feature-extraction", m, return_tensors=True)(FIRST) for m in models)
    for name, pool in ("cosine", lambda x: x.mean(1)), ("class_token_cosine", lambda x: x[:, 0]):
        wanted = torch.cosine_similarity(*(torch.cat([*map(pool, x)]) for x in (ours, theirs)))
        assert found[name] == pytest.approx(wanted.mean().item(), abs=1e-5)


def test_a_vit_is_scored_on_its_class_token(tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **SIZE)
    original = transformers.ViTModel(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    batch = processor(pictures(tmp_path / "data", 12), return_tensors="pt")
    model = with_curves(original, batch)
    arguments = both_saved(tmp_path, model, original, processor)
    found = report("eval", *arguments, "--data", tmp_path / "data")["cosine"]["converted"]
    ours, theirs = model(**batch)[0], original(**batch)[0]
    assert found == pytest.approx(torch.cosine_similarity(ours[:, 0], theirs[:, 0]).mean().item())
    assert abs(found - torch.cosine_similarity(ours.mean(1), theirs.mean(1)).mean()) > 1e-3


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("ForSequenceClassification", {"labels": ["entailment", "neutral", "contradiction"]}),
        ("ForSequenceClassification", {"labels": ["score"], "sentence_transformers": {}}),
        ("ForQuestionAnswering", {}),
    ],
)
def test_a_model_of_pairs_refuses_lone_texts(tmp_path, head, settings):
    original = bert(head, **settings)
    arguments = both_saved(tmp_path, with_curves(original, encoded(FIRST)), original)
    data = table(tmp_path / "data.jsonl", text=FIRST)
    assert "takes a pair of texts" in error_line(command("eval", *arguments, *data))
