"""Tasks with one answer an example: a class, some labels, or a score."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dyt._core.measures import Kind
from dyt.data.example import TextColumns
from dyt.model.outputs import Output
from dyt.tasks import label_mapping, losses
from dyt.tasks.encoding import Processing
from dyt.tasks.task import Task


class Classification(Task):
    """Of texts, pairs of texts, pictures or recordings. A head for regression counts too."""

    name = "classification"
    wanted_data = "examples of all classes, like those that the model will meet"

    def __init__(self, model: nn.Module, processing: Processing) -> None:
        super().__init__(model, processing)
        self._problem = getattr(self.model.config, "problem_type", None)
        self.columns = TextColumns("either", "a classifier")
        if any("entail" in name.lower() for name in self.class_names):
            self.columns = TextColumns("pair", "a model of entailment")
            self.wanted_data = "premises and hypotheses, whose columns --column names"

    @property
    def _usually_pairs(self) -> bool:
        """Most text models with one score are rerankers, though nothing in the config says so."""
        return super()._usually_pairs or len(self.class_names) == 1

    def kind_of(self, output: Output) -> Kind:
        if output.kind == "logits" and self._problem == "multi_label_classification":
            return Kind.LABELS
        if output.kind == "logits" and self._problem == "regression":
            return Kind.VALUES
        return super().kind_of(output)

    def _error(self, ours: Output, theirs: Output) -> Tensor:
        if self.kind_of(ours) is Kind.CLASSES:
            return super()._error(ours, theirs)
        return losses.unexplained_variance(ours.values, theirs.values, None)

    def label_columns(self) -> TextColumns:
        return self.columns

    def mapped_labels(self, given: Sequence[Any]) -> list[Any]:
        if len(self.class_names) == 1:
            return list(label_mapping.scores(given))
        return label_mapping.class_numbers(given, self.class_names, may_be_hidden=True)


class Reranking(Task):
    """A cross-encoder gives a query and a passage one score, by which passages are ranked."""

    name = "reranking"
    columns = TextColumns("pair", "a reranker")
    wanted_data = "queries with passages that do and do not answer them, in two columns"

    def label_columns(self) -> TextColumns:
        return self.columns

    def mapped_labels(self, given: Sequence[Any]) -> list[Any]:
        return list(label_mapping.scores(given))
