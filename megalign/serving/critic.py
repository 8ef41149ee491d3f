"""The critic worker. It serves NeMo-Aligner's three Triton models, and the control calls of our own training runs."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, islice
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from megalign.bridge.settings import Parallel
from megalign.data.images.image import Image, ImageSpan
from megalign.data.images.parts import part_image
from megalign.data.sample import Sample
from megalign.engine.settings import Optim
from megalign.errors import MegalignError, NonFiniteError, UserError
from megalign.platform import ranks
from megalign.platform.device import release_cached_memory
from megalign.recipes.online import singleton_groups
from megalign.recipes.ppo.critic import CRITIC, CriticSettings, LocalCritic
from megalign.recipes.recipe import RecipeModel
from megalign.rpc.protocol import (
    BeginCall,
    ImagePlace,
    ImagesCall,
    SaveCall,
    TrainCall,
    ValuesCall,
    concatenate_rows,
    save_name,
    split_rows,
)
from megalign.serving.requests import TEXT_OR_TOKENS, Rows, check_numbers, required_inputs
from megalign.serving.reward import REWARDS, EngineWorker, unscored_sample
from megalign.serving.saves import CriticSaves
from megalign.serving.settings import WorkerSettings
from megalign.serving.triton_server import Arrays, TensorSpec
from megalign.serving.worker import Handler, Route
from megalign.settings import Settings
from megalign.training.build import build_engine
from megalign.training.checkpointing.index import Checkpoint
from megalign.training.models import check_same_ids, open_model
from megalign.training.run_folder import RunFolder

TRAIN_INPUTS = {"tokens": TensorSpec(np.int64, (-1, -1))} | dict.fromkeys(
    ["returns", "prev_values", "mask"], TensorSpec(np.float32, (-1, -1))
)
ONE_INTEGER = TensorSpec(np.int64, (1,))


class CriticWorker(EngineWorker):
    def __init__(self, settings: WorkerSettings, parallel: Parallel) -> None:
        super().__init__(settings, parallel)
        run = settings.run
        model = open_model(run, run.model, scalar_head=True)
        if settings.critic.layers:
            model = model.first_layers(settings.critic.layers)
        model.tokenizer()
        experts = False
        if settings.critic.reward:
            reward_model = self.open_reward_model(settings.critic.reward)
            check_same_ids("reward model", reward_model, model)
            experts = bool(reward_model.architecture.experts or model.architecture.experts)
            self.set_reward_model(reward_model, experts)
        self.spec = self.model_spec(model, run.lora.model_copy(update={"full": ()}), experts)
        self.model = self.spec.checkpoint
        self.saves = CriticSaves(RunFolder(run).path / "saves", self.spec)
        self.session: str | None = None
        self.last_reply: dict[str, Any] | None = None
        self.unsaved = False
        """Whether `critic_train` has made updates that no save holds. A run asks for saves of its own updates."""
        self.images: dict[str, Image | None] = {}
        """The images of the current step by their digests, with None for those that the run has yet to send."""

    def load(self) -> None:
        super().load()
        saved = ranks.on_rank_0(self.saves.newest_intact)
        self._start_from(saved, self.settings.run.optim, self.settings.critic.clip)
        if saved and ranks.rank() == 0:
            print(f"resuming from {saved.path}", flush=True)

    def state(self) -> dict[str, Any]:
        reads_images = {"reads_images": True} if self.model.vision else {}
        return super().state() | {"version": self.engine.update_count} | reads_images

    def finish(self) -> None:
        if self.unsaved:
            self._save_unowned([])

    def routes(self) -> dict[str, Route]:
        outputs = {"values": TensorSpec(np.float32)} | (REWARDS if self.reward_spec else {})
        return super().routes() | {
            "critic_infer": Route(TEXT_OR_TOKENS, outputs, self.reader.read_text_or_tokens, self._infer, batched=True),
            "critic_train": Route(
                TRAIN_INPUTS, {"loss_mean": TensorSpec(np.float32, (1,))}, self._read_padded, self._train_all
            ),
            "critic_save": Route({"dummy_var": ONE_INTEGER}, {"status": ONE_INTEGER}, dict, self._save_unowned),
        }

    def calls(self) -> dict[type[Settings], Handler]:
        """Return the control calls. Only the run that began the current session may read, train or save."""

        def in_session(handler: Handler) -> Handler:
            return lambda call, inputs: handler(call, inputs) if call.session == self.session else {"lost": True}

        handlers: dict[type[Settings], Handler] = {
            ImagesCall: self._keep_images,
            ValuesCall: self._reply_with_values,
            TrainCall: self._train_once,
            SaveCall: self._save,
        }
        return {call: in_session(handler) for call, handler in handlers.items()} | {BeginCall: self._begin}

    # NeMo-Aligner's protocol.

    def _infer(self, requests: list[tuple[Rows, int]]) -> list[Arrays]:
        """Return each request's `values` ([rows, width], 0 in the padding), and its `rewards` if there is a reward
        model.
        """
        # The engine gives the value before each scored token, so an extra token yields the value after each real one.
        samples = [Sample(np.append(row, 0), np.arange(len(row) + 1)) for rows, _ in requests for row in rows]
        values = iter(self.on_all_ranks(self._values, samples))
        replies: list[Arrays] = [{} for _ in requests]
        if self.reward_spec:
            replies = self.rewards([list(map(unscored_sample, rows)) for rows, _ in requests])
        for (rows, width), reply in zip(requests, replies, strict=True):
            reply["values"] = np.stack([np.pad(each, (0, width - len(each))) for each in islice(values, len(rows))])
        return replies

    def _read_padded(self, inputs: Arrays) -> list[list[Sample]]:
        """Split a `critic_train` request into batches of samples, each cut off after its last unmasked token.

        `tokens` is [rows, width]. `returns`, `prev_values` and `mask` are [rows, width - 1].
        """
        tokens, returns, old_values, mask = required_inputs(inputs, *TRAIN_INPUTS)
        self.reader.check_size(len(tokens), tokens.size)
        self.reader.check_ids(tokens)
        for name in ("returns", "prev_values", "mask"):
            check_numbers(inputs[name], name, (len(tokens), tokens.shape[1] - 1))
        if not np.isin(mask, (0, 1)).all() or not mask.any():
            raise UserError("mask must hold only 0 and 1, and at least one 1")

        def sample(row: int) -> Sample:
            scored = np.flatnonzero(mask[row])
            end = scored[-1] + 2
            values = {"returns": returns[row, scored], "old_values": old_values[row, scored]}
            self.reader.check_length(row, end)
            return Sample(tokens[row, :end], np.append(0, mask[row])[:end], values)

        batches = batched(range(len(tokens)), self.settings.run.train.batch_size)
        return [samples for rows in batches if (samples := [sample(row) for row in rows if mask[row].any()])]

    def _train_all(self, requests: list[list[list[Sample]]]) -> list[Arrays]:
        """Take an optimizer step on each batch. As in NeMo-Aligner, the reply is the last batch's loss."""
        for number, batch in enumerate(requests[0]):
            try:
                loss = self.on_all_ranks(self._update, batch, self.settings.run.optim.lr)["value_loss"]
            except NonFiniteError as error:
                raise UserError(f"after {number} batches, whose updates stay: {error}") from None
            self.session = None
            self.unsaved = True
        return [{"loss_mean": np.array([loss], np.float32)}]

    def _save_unowned(self, requests: list[Any]) -> list[Arrays]:
        """Write a save that belongs to no run, and prune such saves to `checkpoint.keep`."""
        self.on_all_ranks(self._write, save_name(self.engine.update_count), "")
        self.saves.prune("", newest=max(1, self.settings.run.checkpoint.keep))
        self.unsaved = False
        return [{"status": np.zeros(1, np.int64)}]

    # Our own control calls. A client retries, so each may arrive twice.

    def _begin(self, call: BeginCall, inputs: Arrays) -> dict[str, Any]:
        """Start a run's session, from the save that it names or else from the model's initial weights."""
        if call.session != self.session:
            saved = self.saves.find(call.save) if call.save else None
            self.finish()
            self.on_all_ranks(self._start_from, saved, call.optim, call.clip)
            self.session = call.session
            self.last_reply = None
        return {"updates": self.engine.update_count}

    def _reply_with_values(self, call: ValuesCall, inputs: Arrays) -> dict[str, Any]:
        if missing := self._missing_images(call.images):
            return {"missing": missing}
        samples = self._read_samples(inputs, call.images)
        return {"values": concatenate_rows(self.on_all_ranks(self._values, samples), np.float32)}

    def _missing_images(self, places: list[ImagePlace]) -> list[str]:
        """Return the digests of the images that the run has to send first.

        If any are missing, a new step has begun, so the images that this call does not name are dropped.
        """
        named = {place.digest: self.images.get(place.digest) for place in places}
        if missing := [digest for digest, image in named.items() if image is None]:
            self.model.require_vision()
            self.images = named
        return missing

    def _keep_images(self, call: ImagesCall, inputs: Arrays) -> dict[str, Any]:
        for content in call.contents:
            self.reader.check_image_bytes(len(content) * 3 // 4)
            image = part_image(self.read_image(content))
            if image.digest.hex() not in self.images:
                raise UserError("the critic has not asked for this image")
            self.images[image.digest.hex()] = image
        return {}

    def _train_once(self, call: TrainCall, inputs: Arrays) -> dict[str, Any]:
        """Apply the next numbered update. If the last one is sent again, repeat its reply without applying it."""
        if call.number == self.engine.update_count and self.last_reply:
            return self.last_reply
        if call.number != self.engine.update_count + 1:
            raise UserError(f"update {call.number} is out of order: the critic has made {self.engine.update_count}")
        if missing := self._missing_images(call.images):
            return {"missing": missing}
        try:
            samples = self._read_samples(inputs, call.images, "returns", "old_values")
            self.last_reply = {"metrics": self.on_all_ranks(self._update, samples, call.lr)}
        except NonFiniteError as error:
            return {"not_finite": str(error)}
        return self.last_reply

    def _save(self, call: SaveCall, inputs: Arrays) -> dict[str, Any]:
        if not (self.saves.folder / call.name).exists():
            self.on_all_ranks(self._write, call.name, call.run)
        self.saves.prune(call.run, call.keep)
        return {}

    def _read_samples(self, inputs: Arrays, places: list[ImagePlace], *names: str) -> list[Sample]:
        """Return a control call's samples.

        `tokens` and `mask` are [total tokens], and each of `names` is [scored tokens].
        """
        rows = self.reader.read_concatenated(inputs)
        mask, *values = required_inputs(inputs, "mask", *names)
        check_numbers(mask, "mask", inputs["tokens"].shape)
        masks = split_rows(mask, inputs["lengths"])
        counts = [int(each.sum()) for each in masks]
        if not all(counts):
            raise UserError("mask must score a token of each row")
        for name, array in zip(names, values, strict=True):
            check_numbers(array, name, (sum(counts),))
        spans: list[list[ImageSpan]] = [[] for _ in rows]
        for place in places:
            if place.row >= len(rows):
                raise UserError(f"an image is in row {place.row}, but the call has {len(rows)} rows")
            image = replace(cast(Image, self.images[place.digest]), max_tokens=place.max_tokens)
            spans[place.row].append(ImageSpan(image, place.start, place.stop))
        columns = zip(rows, masks, spans, *(split_rows(array, counts) for array in values), strict=True)
        return [
            Sample(row, scored, dict(zip(names, arrays, strict=True)), images=images)
            for row, scored, images, *arrays in columns
        ]

    # The methods below run on every rank.

    def _start_from(self, saved: Checkpoint | None, optim: Optim, clip: float) -> None:
        """Free the current engine, and build a new one from a save or from the model's initial weights."""
        for name in ("engine", "critic"):
            vars(self).pop(name, None)
        gc.collect()
        release_cached_memory()
        try:
            self.engine = build_engine(self.settings.run, self.spec, optim)
            if saved:
                self.engine.load_state(saved.path / CRITIC, update_count=saved.index.progress.updates[CRITIC])
        except UserError as error:
            # The worker has no weights left to serve, so it has to exit instead of refusing the request.
            raise MegalignError(str(error)) from None
        self.critic = LocalCritic(CriticSettings(clip=clip), cast(RecipeModel, self.engine), 0)

    def _values(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        """Return each sample's values, of shape [scored tokens]."""
        return self.critic.values(singleton_groups(samples))

    def _update(self, samples: Sequence[Sample], lr: float) -> dict[str, float]:
        return self.critic.update(singleton_groups(samples), lr)

    def _write(self, name: str, owner: str) -> None:
        self.saves.write(self.engine, name, owner)
