"""The LSTM's dimensions, known without importing torch."""

from dataclasses import dataclass

from fedpriv.errors import InputError
from fedpriv.training.layout import Layout

_MAX_PARAMETERS = 500_000_000  # the server holds several copies, some in float64


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """Everything that defines the model besides its weights."""

    vocabulary: int  # rows of the embedding, special tokens included
    embedding: int
    state: int
    unroll: int  # words in a sequence; each sequence starts from zero state
    input_scale: float

    @property
    def layout(self) -> Layout:
        """The tensors, in the order in which both torch and the kernel hold them."""
        return Layout(
            {
                "embedding": (self.vocabulary, self.embedding),
                "lstm.weight_ih_l0": (4 * self.state, self.embedding),
                "lstm.weight_hh_l0": (4 * self.state, self.state),
                "lstm.bias_ih_l0": (4 * self.state,),
                "lstm.bias_hh_l0": (4 * self.state,),
                "projection.weight": (self.embedding, self.state),
                "projection.bias": (self.embedding,),
            }
        )

    def require_trainable(self) -> None:
        """Refuse a model beyond the limit, before any of it is allocated."""
        if (parameters := sum(self.layout.sizes)) > _MAX_PARAMETERS:
            raise InputError(
                f"The LSTM would have at least {parameters:,} parameters, and the limit is "
                f"{_MAX_PARAMETERS:,}. Lower `state_size`, `embedding_size` or `vocabulary_size`."
            )
