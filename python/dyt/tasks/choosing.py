"""Tells a model's task from its class and its config."""

from __future__ import annotations

from typing import Any

from torch import nn

from dyt.model.dummy_inputs import comes_from
from dyt.tasks.classifying import Classification, Reranking
from dyt.tasks.embedding import Embedding
from dyt.tasks.encoding import Processing
from dyt.tasks.generating import FrameRecognition, Generation, Recognition
from dyt.tasks.language import LanguageModelling
from dyt.tasks.tagging import MaskFilling, QuestionAnswering, Tagging
from dyt.tasks.task import Task

# transformers names a class for its head.
_HEADS: dict[str, type[Task]] = {
    "ForSequenceClassification": Classification,
    "ForImageClassification": Classification,
    "ForImageClassificationWithTeacher": Classification,
    "ForAudioClassification": Classification,
    "ForTokenClassification": Tagging,
    "ForQuestionAnswering": QuestionAnswering,
    "ForQuestionAnsweringSimple": QuestionAnswering,
    "ForMaskedLM": MaskFilling,
    "ForCTC": FrameRecognition,
}
# sentence-transformers leaves one of these in the config of a cross-encoder.
_RERANKER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")


def task_for(model: nn.Module, processing: Processing | None = None) -> Task:
    processing = processing or Processing()
    return _task_class(model, processing)(model, processing)


def _task_class(model: Any, processing: Processing) -> type[Task]:
    if processing.head:
        return Reranking if processing.head.output_name == "scores" else Embedding
    config = getattr(model, "config", None)
    reads_text = getattr(model, "main_input_name", "input_ids") == "input_ids"
    if comes_from(model, "transformers", "PreTrainedModel"):
        name = type(model).__name__
        head = next((task for ending, task in _HEADS.items() if name.endswith(ending)), None)
        is_cross_encoder = any(hasattr(config, key) for key in _RERANKER_KEYS)
        if head is Classification and is_cross_encoder and model.config.num_labels == 1:
            return Reranking
        if head:
            return head
    if getattr(model, "can_generate", bool)():
        if getattr(config, "is_encoder_decoder", False):
            return Generation if reads_text else Recognition
        if reads_text:
            return LanguageModelling
    if getattr(model, "base_model", None) is model:
        return Embedding
    # The user's own recogniser, for which they gave dyt.evaluate a processor.
    return FrameRecognition if processing.decoder and not processing.modality else Task
