"""Watching a script's use of MindSpore, torch or Paddle, through their public names only."""

from __future__ import annotations

import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ranklaunch_worker import protocol, session
from ranklaunch_worker.hook import catching_up, device, model_steps
from ranklaunch_worker.hook.imports import AfterImport
from ranklaunch_worker.hook.mishaps import survived

if TYPE_CHECKING:
    from ranklaunch_worker.hook.drill import Drill


class FrameworkWatch:
    def __init__(
        self,
        on_import: Callable[[str, ModuleType], None],
        on_join: Callable[[], None],
        refuse: Callable[[str], None],
    ) -> None:
        self._refuse = refuse
        self.joined = False
        self._on_join = on_join
        self._has_subgroups = False
        self._trains = False
        self.drill: Drill | None = None
        self._drilled: list[Any] = []  # the weights of all optimizers, in a drill
        self._optimizers: list[tuple[weakref.ref[Any], list[Any]]] = []  # each with its weights
        self._replicated: list[tuple[str, Any]] = []  # the weights of torch's latest DDP over all ranks
        AfterImport(
            {
                "mindspore": lambda module: on_import("MindSpore", module),
                "paddle": lambda module: on_import("Paddle", module),
                "torch": lambda module: on_import("torch", module),
                "torch.distributed.distributed_c10d": self._watch_torch_groups,
                "torch.nn.parallel.distributed": self._watch_ddp,
                "torch.optim.optimizer": self._watch_torch_optimizers,
                "transformers.trainer": _watch_hugging_face,
                "mindspore.communication.management": self._watch_groups,
                "paddle.distributed.parallel": lambda module: self._watch_join(module, "init_parallel_env"),
                "mindspore.train": _watch_model,
                "mindspore.train.serialization": lambda module: catching_up.watch_saves(
                    module, "save_checkpoint", "ckpt_file_name"
                ),
                "torch.serialization": self._watch_torch_saves,
                "mindspore.nn.optim.optimizer": self._watch_optimizers,
                "mindspore.experimental.optim.optimizer": self._watch_optimizers,
            }
        )

    def hand_in_digest(self) -> None:
        """Whatever goes wrong here leaves the replicas unchecked, and the job unharmed."""
        with survived("the replica check"):
            weights = list({id(weight): weight for _, own in self._optimizers for weight in own}.values())
            if weights and self._is_data_parallel(weights):
                from ranklaunch_worker import replicas

                session.send("digest", digest=replicas.digest_of(weights), basis=replicas.layout_of(weights))
            elif self._replicated:
                from ranklaunch_worker import replicas

                digest, basis = replicas.of_torch(self._replicated)
                session.send("digest", digest=digest, basis=basis)

    def begin_drill(self, channel: protocol.Channel) -> None:
        from ranklaunch_worker.hook.drill import Drill

        self.drill = Drill(channel, lambda: self._drilled)

    def _is_data_parallel(self, weights: list[Any]) -> bool:
        setting = sys.modules["mindspore"].get_auto_parallel_context
        return (
            not self._has_subgroups
            and setting("parallel_mode") in ("stand_alone", "data_parallel")
            and not setting("enable_parallel_optimizer")
            and not any(weight.layerwise_parallel or weight.sliced for weight in weights)
        )

    def _watch_groups(self, module: ModuleType) -> None:
        from ranklaunch_worker.hook import meeting  # late, as it imports modules that a script may shadow

        vars(module)["init"] = meeting.hurried()(module.init)
        self._watch_join(module, "init", lambda: self._check(device.of_mindspore()))
        _wrap(module, "init", after=lambda *_: meeting.warn_if_renumbered(module))

        def note_subgroup(*_: Any) -> None:
            self._has_subgroups = True

        _wrap(module, "create_group", after=note_subgroup)

    def _watch_torch_groups(self, module: ModuleType) -> None:
        from ranklaunch_worker.hook import meeting

        self._watch_join(module, "init_process_group", meeting.await_torchs_store)

    def _watch_ddp(self, module: ModuleType) -> None:
        def remember(ddp: Any, *_: Any) -> None:
            self._check(device.of_torch(ddp.module.parameters()))
            is_over_all = ddp.process_group.size() == int(os.environ["RANK_SIZE"])
            named = ddp.module.named_parameters() if is_over_all else ()
            own = [
                (name, one)
                for name, one in named
                if one.requires_grad and name not in ddp.parameters_to_ignore
            ]
            self._replicated = own if os.environ.get(protocol.CHECK_REPLICAS_VARIABLE) == "1" else []

        _wrap(module.DistributedDataParallel, "__init__", after=remember)

    def _check(self, problem: str | None) -> None:
        if problem:
            self._refuse(problem)

    def _note_training(self) -> None:
        if not self._trains:
            self._trains = True
            session.send("optimizer")

    def _watch_join(self, module: ModuleType, name: str, first: Callable[[], None] = lambda: None) -> None:
        def joining() -> None:
            session.phase("connecting")
            first()

        def joined(*_: Any) -> None:
            self.joined = True
            self._on_join()
            session.send("joined")
            session.phase("preparing")

        _wrap(module, name, before=joining, after=joined)

    def _watch_torch_optimizers(self, module: ModuleType) -> None:
        def remember(optimizer: Any, *_: Any) -> None:
            self._check(device.of_torch())
            self._note_training()
            if self.drill:
                self._drilled += [weight for group in optimizer.param_groups for weight in group["params"]]
                optimizer.register_step_post_hook(lambda *_: session.on_step())

        _wrap(module.Optimizer, "__init__", after=remember)

    def _watch_torch_saves(self, module: ModuleType) -> None:
        """It opens its file outside Python, where a drill would not see it."""
        catching_up.watch_saves(
            module, "save", "f", lambda path: self.drill.check_write(path) if self.drill else None
        )

    def _watch_optimizers(self, module: ModuleType) -> None:
        def remember(optimizer: Any, *_: Any) -> None:
            self._check(device.of_mindspore())
            self._note_training()
            if self.drill:
                self._drilled += optimizer.parameters
            if os.environ.get(protocol.CHECK_REPLICAS_VARIABLE) == "1":
                if self._optimizers:  # a sweep's discarded models must not stay on the card for our sake
                    gc.collect()
                    self._optimizers = [entry for entry in self._optimizers if entry[0]() is not None]
                self._optimizers.append((weakref.ref(optimizer), list(optimizer.parameters)))

        _wrap(module.Optimizer, "__init__", after=remember)


def _watch_model(module: ModuleType) -> None:
    model_steps.watch(module)
    catching_up.watch_evaluations(module)


def _watch_hugging_face(module: ModuleType) -> None:
    """Without cards, its Trainer joins the other ranks and then ignores them."""

    def warn_if_alone(trainer: Any, *_: Any) -> None:
        if trainer.args.world_size == 1 < int(os.environ["RANK_SIZE"]):
            session.warn(
                "each rank's Trainer trains alone, and all save over each other. Without cards, its "
                'TrainingArguments need use_cpu=True and ddp_backend="gloo".'
            )

    _wrap(module.Trainer, "__init__", after=warn_if_alone)


def _wrap(
    owner: Any, name: str, after: Callable[..., object], before: Callable[[], object] = lambda: None
) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with survived(f"the start of {name}"):
            before()
        result = original(*args, **kwargs)
        with survived(f"the end of {name}"):
            after(*args)
        return result

    setattr(owner, name, watched)
