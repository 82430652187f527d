"""A trained classifier from a run's folder: predicting with it, and exporting it."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedpriv.classification.characters import CharacterModel
from fedpriv.classification.images import ImageModel
from fedpriv.data.images.pixels import ImageSize, UnreadableImageError, decode_image
from fedpriv.data.vocabulary import FIRST_WORD, PADDING, SENTENCE_START, UNKNOWN
from fedpriv.durable import replace_file
from fedpriv.errors import InputError, shown
from fedpriv.nextword.predict import suggest
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.model_file import load_model
from fedpriv.runs.tasks.exporting import create_folder, require_onnx


def trained_network(model: ImageModel | CharacterModel, folder: RunFolder) -> nn.Module:
    """Return the model's network with the weights that a run last saved."""
    network = model.build()
    load_model(folder.model, network)
    return network.eval()


@dataclass(frozen=True)
class StoredImageModel:
    """Classifies image files."""

    model: ImageModel
    network: nn.Module

    def suggest(self, text: str, count: int) -> list[tuple[str, float]]:
        """Return the likeliest classes of the image at the path `text`, with probabilities."""
        path = Path(text)
        try:
            if not path.is_file():
                raise UnreadableImageError("is no file")
            pixels = decode_image(path.read_bytes(), ImageSize.of(self.model.shape))
        except (OSError, UnreadableImageError) as error:
            problem = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
            raise InputError(
                f"The image {shown(str(path))} {problem}. This run classifies images; give the "
                "path of one."
            ) from None
        with torch.inference_mode():
            chances = self.network(self.model.inputs(pixels[None]))[0].softmax(dim=0).tolist()
        ranked = sorted(zip(self.model.classes, chances, strict=True), key=lambda pair: -pair[1])
        return ranked[:count]

    def export(self, out: Path) -> dict[str, Any]:
        """Write the ONNX model, and return how to prepare its input and read its output."""
        model, (channels, height, width) = self.model, self.model.shape
        _write_onnx(self.network, "images", torch.zeros(1, *model.shape), {0: "batch"}, out)
        return {
            "task": "images",
            "input": (
                "images: float32 [batch, channels, height, width], as (pixel / 255 - pixel_mean) "
                "/ pixel_std; three channels are red, green and blue"
            ),
            "output": "logits: float32 [batch, classes]",
            "channels": channels,
            "height": height,
            "width": width,
            "pixel_mean": list(model.pixel_mean),
            "pixel_std": list(model.pixel_std),
            "classes": list(model.classes),
        }


@dataclass(frozen=True)
class StoredCharacterModel:
    """Continues text by one character."""

    model: CharacterModel
    network: nn.Module

    def suggest(self, text: str, count: int) -> list[tuple[str, float]]:
        """Return the likeliest characters to follow `text`, each with its probability."""
        return suggest(self.network, self.model.encoder, self.model.unroll, text, count)

    def export(self, out: Path) -> dict[str, Any]:
        """Write the ONNX model, and return how to prepare its input and read its output."""
        ids = torch.zeros(1, self.model.unroll, dtype=torch.int64)
        _write_onnx(self.network, "ids", ids, {0: "batch", 1: "time"}, out)
        return {
            "task": "characters",
            "input": (
                "ids: int64 [batch, time], the last context_characters of: text_start, and then "
                "first_character plus each character's place in the alphabet, after Unicode's NFC"
            ),
            "output": "logits: float32 [batch, time, ids], for the character after each",
            "context_characters": self.model.unroll,
            "ids": {
                "padding": PADDING,
                "unknown": UNKNOWN,
                "text_start": SENTENCE_START,
                "first_character": FIRST_WORD,
            },
            "alphabet": list(self.model.alphabet),
        }


def _write_onnx(
    network: nn.Module, name: str, example: torch.Tensor, free_axes: dict[int, str], out: Path
) -> None:
    require_onnx()
    content: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the newer exporter would need a further package
        torch.onnx.export(
            network,
            (example,),
            content,
            input_names=[name],
            output_names=["logits"],
            dynamic_axes={name: free_axes, "logits": free_axes},
            opset_version=17,
            dynamo=False,
        )
    create_folder(out)
    replace_file(out / "model.onnx", content.getvalue())
