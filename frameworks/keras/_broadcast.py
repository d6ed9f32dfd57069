"""Broadcasts the root's model and optimizer before the first step, which may build them."""

from collections.abc import Callable
from typing import Any

from horovod.common.collectives import allgather_object
from horovod.common.job import Job
from horovod.keras import _optimizer
from horovod.keras._flavour import backend, keras, unconverted


def variables_of(optimizer: Any) -> list[Any]:
    listed = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    # Keras 2's `variables` leaves out the loss scale and the learning rate.
    scale = getattr(optimizer, "_loss_scale", None)
    others = [getattr(scale, name, None) for name in ("current_loss_scale", "counter")]
    others.append(getattr(optimizer, "learning_rate", None))
    return [*listed, *(one for one in others if hasattr(one, "assign"))]


def _weights_of(model: Any) -> list[Any]:
    try:
        return list(model.weights)
    except ValueError:  # In Keras 2, if it holds a model that is not built.
        layers = [layer for layer in model._flatten_layers() if not hasattr(layer, "fit")]
        return [weight for layer in layers for weight in layer.weights]


def state_of(model: Any) -> list[Any]:
    """The weights and optimizer variables. `model.variables` would include dropout's seeds."""
    # A GAN, say, has optimizers of its own.
    found = [getattr(model, "optimizer", None), *vars(model).values()]
    optimizers = [one for one in found if hasattr(type(one), "apply_gradients")]
    variables = [*_weights_of(model), *(v for one in optimizers for v in variables_of(one))]
    return list({id(variable): variable for variable in variables}.values())


def _compare(model: Any) -> list[tuple[bool, int]]:
    """For each rank: whether all of its layers are built, and how many variables it has."""
    is_built = all(layer.built for layer in model._flatten_layers())
    return allgather_object((is_built, len(state_of(model))), "BroadcastGlobalVariablesCallback")


def _are_built_alike(everyones: list[tuple[bool, int]]) -> bool:
    return set(everyones) == {(True, everyones[0][1])}


class FirstBroadcast:
    def __init__(self, root_rank: int, device: str, local_variables: list[Any]) -> None:
        self._done_at: int | None = None
        self._root_rank, self._device = root_rank, device
        self._local = local_variables
        self._unhook: Callable[[], object] = lambda: None

    @property
    def is_done(self) -> bool:
        """False again after an elastic reset, since a new worker will wait for the broadcast."""
        return self._done_at == Job.resets

    def before_training(self, model: Any) -> None:
        if self.is_done:
            return
        if _are_built_alike(_compare(model)):
            self.now(model)
        else:
            self._hook_first_step(model)

    def now(self, model: Any) -> None:
        self._done_at = Job.resets
        self._unhook()
        self._unhook = lambda: None
        local = set(map(id, self._local))
        variables = [variable for variable in state_of(model) if id(variable) not in local]
        with backend.outside_traces():
            done = backend.broadcast_variables(variables, self._root_rank, self._device)
            backend.run(keras, done)

    def _before_eager_step(self, model: Any, data: Any) -> None:
        """Builds the model and broadcasts it. If it cannot be built yet, `after` broadcasts it."""
        if not model.built and type(model).call is not keras.Model.call:
            model(keras.utils.unpack_x_y_sample_weight(data)[0])
        everyones = _compare(model)
        is_built = all(built for built, _ in everyones)
        # The root may have slots from a checkpoint, and the others none yet.
        if is_built and not _are_built_alike(everyones) and model.optimizer is not None:
            _optimizer.build(model.optimizer, model.trainable_variables)
        if _are_built_alike(_compare(model)):
            self.now(model)

    def _hook_first_step(self, model: Any) -> None:
        attributes, plain = vars(model), model.train_step
        own = attributes.get("train_step")
        self._unhook = lambda: (
            attributes.pop("train_step") if own is None else attributes.update(train_step=own)
        )

        @unconverted
        def before(data: Any) -> None:
            if not self.is_done and not backend.is_tracing():
                self._before_eager_step(model, data)

        # Once a step has been traced, its variables exist, and it has not yet run.
        @unconverted
        def after() -> None:
            if not self.is_done and backend.have_values(state_of(model)):
                self.now(model)

        def train_step(data: Any) -> Any:
            before(data)
            logs = plain(data)
            after()
            return logs

        attributes["train_step"] = train_step
        model.make_train_function(force=True)
