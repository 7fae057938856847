"""Embedding models, classifiers and rerankers: a transformer's layers, with a pooler in place of the LM head."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from baton.models.blocks.attention import BidirectionalAttention
from baton.models.blocks.norm import NoNorm, Norm
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder
from baton.ops.protocol import Activation, Ops, Pooling, Projection, Tensor, Weight

ScoreFunction = Literal["sigmoid", "softmax", "identity"]

CLASSIFIER_SUFFIX = "ForSequenceClassification"
_SCORE_FUNCTIONS: dict[str, ScoreFunction] = {"Sigmoid": "sigmoid", "Identity": "identity"}
_MAX_LABELS = 2**16


@dataclass(frozen=True)
class Classifier:
    output: Projection  # a logit for each label
    labels: tuple[str, ...]
    score_function: ScoreFunction  # from its logits to its scores
    hidden: tuple[Projection, Activation, Norm] | None = None  # a layer before the output
    needs_pairs: bool = False  # its labels answer a prompt about two texts, and mean nothing for one

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        if self.hidden:
            dense, activation, norm = self.hidden
            x = norm(ops, ops.activate(ops.linear(x, dense), activation))
        return ops.linear(x, self.output)


@dataclass(frozen=True)
class PoolingModel(Decoder):
    """Its output for a prompt is one row, reported as the hidden state: an embedding, or its classifier's logits.

    It has no LM head, so `head` is only the embedding again, or the matrix that its classifier takes rows of.
    """

    pooling: Pooling = "last"
    classifier: Classifier | None = None
    normalizes: bool = True  # whether an embedding is scaled to unit length
    token_types: Weight | None = None
    embedding_norm: Norm = field(default_factory=NoNorm)
    text_prefix: str = ""  # goes before each text to embed
    lowers_case: bool = False

    @classmethod
    def of(cls, decoder: Decoder, **changes: Any) -> "PoolingModel":
        return cls(**{each.name: getattr(decoder, each.name) for each in fields(decoder)} | changes)

    @property
    def is_encoder(self) -> bool:
        return isinstance(self._mixers[0], BidirectionalAttention)

    @property
    def needs_whole_prompts(self) -> bool:
        return self.is_encoder or self.pooling != "last"

    @property
    def output_size(self) -> int:
        return len(self.classifier.labels) if self.classifier else self.hidden_size

    def _embed(self, ops: Ops[Tensor]) -> Tensor:
        x = super()._embed(ops)
        return self.embedding_norm(ops, ops.add(x, ops.embed_token_types(self.token_types)) if self.token_types else x)

    def _output(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        if self.needs_whole_prompts:
            x = ops.sampled_rows(x, self.pooling)
        if self.classifier:
            x = self.classifier(ops, x)
        ops.report_hidden_state(x)
        return ops.scale(x, 1)  # a copy for the sampler, which overwrites its input, and whose token is ignored


def is_classifier(config: HFConfig) -> bool:
    names = config.values.get("architectures")
    return isinstance(names, list) and any(str(name).endswith(CLASSIFIER_SUFFIX) for name in names)


def classifier(
    scope: WeightScope, name: str, hidden: tuple[Projection, Activation, Norm] | None = None, has_bias: bool = True
) -> Classifier:
    config = scope.config
    names = config.section("id2label").values
    if (count := config.count("num_labels", len(names) or 2)) > _MAX_LABELS:
        raise config.invalid("num_labels", f"at most {_MAX_LABELS}")
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    is_exclusive = count > 1 and config.text("problem_type", "") != "multi_label_classification"
    # A cross-encoder names the function that sentence-transformers applies to its one logit.
    named = config.section("sentence_transformers").values.get("activation_fn")
    named = str(named or config.values.get("sbert_ce_default_activation_function") or "Sigmoid").rpartition(".")[2]
    if named not in _SCORE_FUNCTIONS:
        raise config.unsupported("activation_fn", named, " or ".join(_SCORE_FUNCTIONS))
    output = scope.projection(name, count, config.count("hidden_size"), has_bias, keeps_precision=True)
    return Classifier(output, labels, "softmax" if is_exclusive else _SCORE_FUNCTIONS[named], hidden)
