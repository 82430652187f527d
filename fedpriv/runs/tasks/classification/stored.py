"""A trained classifier from a run's folder: predicting with it, and exporting it."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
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
from fedpriv.runs.tasks.exporting import Example, Exported, create_folder, open_onnx, require_onnx

_TEXTS = ("", "how are yo", "Cafe\u0301 no. 7\nThank")  # for the test vectors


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

    def export(self, out: Path) -> Exported:
        """Write the ONNX model, and return how to prepare its input and read its output."""
        model, (channels, height, width) = self.model, self.model.shape
        blank = torch.zeros(1, *model.shape)
        networks = _write_onnx(self.network, "images", blank, {0: "batch"}, out)
        description = {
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
        examples = []
        for step in (0, 7, 101):
            pixels = (np.arange(blank.numel()) * step % 256).astype(np.uint8).reshape(blank.shape)
            rule = f"pixel i, in the order [channels, height, width], is {step} * i % 256"
            examples.append(Example({"step": step, "pixels": rule}, model.inputs(pixels)))
        return Exported(description, networks, examples)


@dataclass(frozen=True)
class StoredCharacterModel:
    """Continues text by one character."""

    model: CharacterModel
    network: nn.Module

    def suggest(self, text: str, count: int) -> list[tuple[str, float]]:
        """Return the likeliest characters to follow `text`, each with its probability."""
        return suggest(self.network, self.model.encoder, self.model.unroll, text, count)

    def export(self, out: Path) -> Exported:
        """Write the ONNX model, and return how to prepare its input and read its output."""
        ids = torch.zeros(1, self.model.unroll, dtype=torch.int64)
        networks = _write_onnx(self.network, "ids", ids, {0: "batch", 1: "time"}, out)
        description = {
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
        return Exported(description, networks, list(map(self._example, _TEXTS)))

    def _example(self, text: str) -> Example:
        ids = list(map(int, self.model.encoder.context(text)[-self.model.unroll :]))
        return Example({"text": text, "ids": ids}, torch.tensor([ids]))


class _OnnxNetwork(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._session = open_onnx(path)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        (expected,) = self._session.get_inputs()
        typed = inputs if inputs.is_floating_point() else inputs.long()
        return torch.from_numpy(self._session.run(None, {expected.name: typed.numpy()})[0])


def _write_onnx(
    network: nn.Module, name: str, example: torch.Tensor, free_axes: dict[int, str], out: Path
) -> dict[str, nn.Module]:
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
    return {"model.onnx": _OnnxNetwork(out / "model.onnx")}
