"""The LSTM's dimensions, known without importing torch."""

from dataclasses import dataclass

from fedpriv.training.layout import Layout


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
