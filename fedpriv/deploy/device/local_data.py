"""A device's own data or Task as a trainer, for whichever model the server describes."""

from fedpriv.data.images.pixels import ImageSize
from fedpriv.data.origin import NoImagesError
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.deploy.device.described_models import DescribedModel, described_model
from fedpriv.deploy.device.own_data import OwnData
from fedpriv.errors import InputError, warn
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.layout import Layout
from fedpriv.training.recipe import Trainer
from fedpriv.versions import is_light_install

_TRIAL_SIZE = ImageSize(8, 8, 3)  # the real one comes with the server's model


class LocalData:
    """Text or images for any built-in model. Data that cannot be read are refused at once.

    A device that `hides_failures` takes part whatever its files hold, so that no server can tell.
    """

    def __init__(self, data: OwnData, *, hides_failures: bool = False) -> None:
        self._data, self._kinds = data, {"text", "images"}
        try:
            readable = _readable_kinds(data)
        except InputError as problem:
            if not (hides_failures and all(path.exists() for path in data.paths)):
                raise
            warn(f"{problem} Until then this device sends masked zeros.")
        if not hides_failures:
            self._kinds = readable

    def sizes(self, description: str) -> list[int]:
        """Return the lengths of the described model's tensors."""
        return self._model(description).sizes()

    def __call__(self, description: str, hooks: Hooks) -> Trainer:
        return self._model(description).trainer(self._data, hooks)

    def _model(self, description: str) -> DescribedModel:
        model = described_model(description)
        if model.learns_from not in self._kinds:
            raise InputError(
                f"The server's model learns from {model.learns_from}; start this device with such "
                "`data`."
            )
        return model


class LocalTask:
    """A Task that holds this device's one user. It ignores the server's description."""

    def __init__(self, reference: str) -> None:
        from fedpriv.runs.tasks.own_task import load_task
        from fedpriv.training.parameters import check_model, to_arrays

        task = load_task(reference)
        if (users := len(task.data)) != 1:
            raise InputError(f"`task` has {users} users; on a device it holds just its own.")
        self._task, self._model = task, check_model(task.model())
        self._layout = Layout.of(to_arrays(self._model))

    def sizes(self, description: str) -> list[int]:
        """Return the lengths of its own model's tensors."""
        return self._layout.sizes

    def __call__(self, description: str, hooks: Hooks) -> Trainer:
        return self._task.trainer_with(hooks, self._model)


def _readable_kinds(data: OwnData) -> set[str]:
    """Return whether the data are text, images or both, and refuse them if they are neither."""
    kinds, problem = set(), None
    try:
        data.text(Vocabulary([]))
        kinds.add("text")
    except InputError as error:
        problem = error
    try:
        if is_light_install():
            raise NoImagesError("fedpriv-device reads no images; install fedpriv in its place.")
        data.find_user(data.images(_TRIAL_SIZE).keys)
        kinds.add("images")
    except NoImagesError as error:
        problem = error if data.options.image_column else problem
    except InputError as error:
        problem = error
    if problem is not None and not kinds:
        raise problem
    return kinds
