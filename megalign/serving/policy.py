"""The policy worker, which runs the `hf` generator on weights that a training run sends to it."""

import math
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from torch import Tensor

from megalign.bridge.settings import Parallel
from megalign.errors import UserError, WorkerError
from megalign.generation.builtin.hf import HfGenerator
from megalign.generation.generator import Completion, Request, RequestQueue
from megalign.generation.servers.protocol import (
    ANSWERS,
    BeginRefitCall,
    BucketCall,
    CollectCall,
    EndRefitCall,
    GenerateCall,
    JoinCall,
    NumberedRequest,
    ProfileCall,
    RefitCall,
    SubmitCall,
)
from megalign.generation.settings import Sampling
from megalign.generation.transfer.group import gpu_uuid
from megalign.generation.transfer.http_buckets import WeightReceiver
from megalign.platform import ranks
from megalign.platform.device import on_one_cpu_thread
from megalign.rpc.protocol import authorization
from megalign.serving.chat import serve_chat
from megalign.serving.incoming_weights import BucketReceiver, IncomingWeights
from megalign.serving.pending_answers import PendingAnswers
from megalign.serving.requests import parse_json, required_inputs
from megalign.serving.settings import WorkerSettings
from megalign.serving.triton_proxy import triton_routes
from megalign.serving.triton_server import Arrays, TensorSpec
from megalign.serving.worker import Handler, Route, Worker, json_reply
from megalign.settings import Settings
from megalign.training.data import chat_encoder
from megalign.training.models import open_model

NO_WEIGHTS = "a refit was cut short, so the worker has no complete weights until the next one"


class _RefitAbandoned(Exception):
    """The rest of a refit's tensors will not come."""


def _failed(error: Exception) -> Future[list[Completion]]:
    future = Future[list[Completion]]()
    future.set_exception(error)
    return future


class PolicyWorker(Worker):
    """A worker that generates answers with continuous batching, and takes new weights between two forward passes.

    Nothing is generated from the start of a refit until all its tensors have arrived, so no token comes from a mix.
    """

    answers_on_threads = True

    def __init__(self, settings: WorkerSettings, parallel: Parallel) -> None:
        super().__init__(settings, parallel)
        self.model = open_model(settings.run, settings.run.model).with_weights()
        self.model.tokenizer()

    def load(self) -> None:
        run, shapes = self.settings.run, self.model.architecture.shapes
        self.generator = HfGenerator(self.model, run.precision, run.rollout.batch_size, settings=run.rollout)
        self.generator.refit(((name, self.model.tensor(name)) for name in shapes), 0)
        self.version: int | None = 0
        """None from the start of a refit until it is complete."""
        self._tower_shapes = self.model.vision.shapes if self.model.vision else {}
        self._gpus = ranks.gather_on_host(gpu_uuid())
        self._incoming: IncomingWeights | None = None
        self._buckets = BucketReceiver()
        self._http_receiver: WeightReceiver | None = None
        self._http_tensors: dict[str, Tensor] = {}
        self._answers = PendingAnswers()
        self._queue, self._unanswered = RequestQueue(), set[Future[list[Completion]]]()
        self._queue_lock = threading.RLock()

    def listen(self, stack: ExitStack) -> str:
        """Serve the chat API at the worker's URL, and pass Triton's routes on from there."""
        serve, context = self.settings.serve, self.reader.context
        try:
            encoder = chat_encoder(self.settings.run, self.model)
            encoder.encode_prompt([{"role": "user", "content": "Hello"}], None)
        except (UserError, ValueError) as error:
            print(f"warning: this worker has no chat API: {error}", file=sys.stderr, flush=True)
            return super().listen(stack)
        routes = triton_routes(self.start_triton(stack, "127.0.0.1", 0))
        key = (authorization() or "").removeprefix("Bearer ") if serve.require_token else None
        address = socket.gethostbyname(serve.host), self.settings.port
        chat = serve_chat(self.model.name, encoder, context, self.submit, *address, key, routes)
        return stack.enter_context(chat).removesuffix("/v1")

    def state(self) -> dict[str, Any]:
        return {"version": self.version or 0}

    def routes(self) -> dict[str, Route]:
        adapter, text = TypeAdapter(CollectCall), TensorSpec(bytes, (1,))

        def read(inputs: Arrays) -> CollectCall:
            return parse_json(adapter, inputs["call"][0], "call")

        def answer(calls: list[CollectCall]) -> list[Arrays]:
            return [json_reply(self._answers.collect(call.client, call.waiting)) for call in calls]

        return {ANSWERS: Route({"call": text}, {"reply": text}, read, answer)}

    def calls(self) -> dict[type[Settings], Handler]:
        def on_main_thread(method: Any) -> Handler:
            return lambda call, inputs: self.on_main_thread(self.on_all_ranks, method, call).result() or {}

        return {
            SubmitCall: self._accept_requests,
            GenerateCall: self._answer_prompts,
            ProfileCall: lambda call, inputs: {"version": self.version, "gpus": self._gpus},
            JoinCall: on_main_thread(self._join),
            BeginRefitCall: on_main_thread(self._begin_refit),
            BucketCall: on_main_thread(self._receive_bucket),
            EndRefitCall: on_main_thread(self._end_refit),
            RefitCall: self._take_http_bucket,
        }

    def submit(self, request: Request) -> Future[list[Completion]]:
        """Start a request. Any thread of rank 0 may call this. During a refit, the request waits."""
        try:
            self._check_limits(len(request.prompt), request.sampling, request.stop_tokens)
            self.reader.check_image_bytes(sum(len(span.image.read()) for span in request.images))
            with self._queue_lock:
                if self.version is None and not self._incoming:
                    raise WorkerError(NO_WEIGHTS)
                future = self._queue.submit(request)
                self._unanswered.add(future)
        except (UserError, WorkerError) as error:
            return _failed(error)
        future.add_done_callback(self._unanswered.discard)
        # This ends the main thread's wait.
        self.on_main_thread(lambda: None)
        return future

    # The handlers below run on rank 0, on the thread of the control route.

    def _accept_requests(self, call: SubmitCall, inputs: Arrays) -> dict[str, Any]:
        for each in call.requests:
            try:
                future = self.submit(self._read_request(each))
            except UserError as error:
                future = _failed(error)
            self._answers.add(call.client, each.number, future)
        return {}

    def _read_request(self, sent: NumberedRequest) -> Request:
        if sent.images:
            self.model.require_vision()
        images = self.reader.read_images(sent.images, self.settings.run.data.max_image_pixels)
        return Request(sent.prompt, sent.sampling, tuple(sent.seed), tuple(sent.stops), images=images)

    def _answer_prompts(self, call: GenerateCall, inputs: Arrays) -> dict[str, Any]:
        """Generate answers. If the call expects another version of the weights, reply with only the current version."""
        if self.version is None:
            raise UserError("a refit is under way, or was cut short")
        if call.version not in (None, self.version):
            return {"version": self.version}
        prompts = [row.tolist() for row in self.reader.read_concatenated(inputs)]
        self._check_limits(1, call.sampling, call.stops, len(prompts))
        if call.numbers is not None and len(call.numbers) != len(prompts):
            raise UserError(f"numbers must have one for each of the {len(prompts)} prompts")
        futures = [
            self.submit(Request(prompt, call.sampling, (*call.seed, number), tuple(call.stops or ())))
            for prompt, number in zip(prompts, call.numbers or range(len(prompts)), strict=True)
        ]
        keys = "tokens", "logprobs", "finish"
        answers = [[{key: getattr(each, key) for key in keys} for each in future.result()] for future in futures]
        return {"version": self.version, "answers": answers}

    def _take_http_bucket(self, call: RefitCall, inputs: Arrays) -> dict[str, Any]:
        """Collect one bucket in CPU memory, and switch to the weights after the last. A refusal changes nothing."""
        receiver = self._http_receiver
        if call.bucket == 0 or receiver is None:
            receiver = WeightReceiver(call.version, self.model.architecture.shapes, self._tower_shapes)
        receiver.add(call, *required_inputs(inputs, "weights"))
        self._http_receiver = None if call.last else receiver
        if call.last:
            self.on_main_thread(self._switch_to_http_tensors, receiver).result()
        return {"version": self.version}

    def _check_limits(self, length: int, sampling: Sampling, stops: Sequence[int] | None, prompts: int = 1) -> None:
        self.reader.check_length(0, length)
        if sampling.max_new_tokens > self.reader.context:
            raise UserError(f"max_new_tokens is over the model's context of {self.reader.context}")
        answers = prompts * sampling.samples
        self.reader.check_size(answers, answers * sampling.max_new_tokens)
        self.reader.check_ids(np.array(stops or [0], object))

    # The methods below run on the main thread, and on every rank unless they say otherwise.

    def work(self) -> None:
        while True:
            self._poll_and_refit(ranks.POLL_SECONDS)
            while ranks.broadcast_on_host(bool(self._unanswered)):
                self.generator.serve(self._queue if ranks.rank() == 0 else None, self._between_passes)

    def _between_passes(self) -> None:
        self._poll_and_refit(0)
        with self._queue_lock:
            # Leave `serve` when idle, because it would notice a call only ten times a second.
            if not self._unanswered:
                self._replace_queue()

    def _poll_and_refit(self, seconds: float) -> None:
        self.poll(seconds)
        self._answers.drop_absent_clients()
        while incoming := self._incoming:
            with suppress(_RefitAbandoned), on_one_cpu_thread():
                self.generator.refit(self._tensors_as_they_arrive(incoming), incoming.version)
            with self._queue_lock:
                if self._incoming is incoming:
                    self._incoming = None
                if incoming.state == "abandoned":
                    for future in self._unanswered.copy():
                        with suppress(InvalidStateError):
                            future.set_exception(WorkerError(NO_WEIGHTS))
                    self._replace_queue()

    def _replace_queue(self) -> None:
        """Make `serve` return before its next forward pass."""
        self._queue.close()
        self._queue = RequestQueue()

    def _tensors_as_they_arrive(self, incoming: IncomingWeights) -> Iterator[tuple[str, Tensor]]:
        """Yield each bucket's tensors before the next poll. Control calls come one at a time, so none is missed."""
        while incoming.state != "abandoned":
            yield from incoming.arrived
            incoming.arrived = ()
            if incoming.state == "complete":
                return
            if ranks.rank() == 0 and time.monotonic() > incoming.last_call + incoming.timeout:
                self.on_main_thread(self.on_all_ranks, self._end_refit, EndRefitCall(version=None))
            self.poll(ranks.POLL_SECONDS)
        raise _RefitAbandoned

    def _join(self, call: JoinCall) -> None:
        self._buckets.join(call)

    def _begin_refit(self, call: BeginRefitCall) -> None:
        shapes = dict(self.model.architecture.shapes)
        self._start(IncomingWeights(call.version, shapes, call.timeout, optional=dict(self._tower_shapes)))
        self.version = None

    def _receive_bucket(self, call: BucketCall) -> None:
        incoming = self._open_refit()
        contents = incoming.checked_contents(call)
        if call.group not in self._buckets.groups:
            raise UserError(f"the worker is not in the group {call.group}")
        incoming.arrived = self._buckets.receive(call.group, contents).items()
        incoming.mark_arrived(contents)

    def _end_refit(self, call: EndRefitCall) -> None:
        if call.version is None:
            if self._incoming and self._incoming.state == "open":
                self._incoming.state = "abandoned"
            return
        incoming = self._open_refit()
        if incoming.version != call.version:
            raise UserError("another run has begun a refit")
        if incoming.missing:
            raise UserError(f"{len(incoming.missing)} tensors are missing, such as {next(iter(incoming.missing))}")
        incoming.state, self.version = "complete", call.version

    def _switch_to_http_tensors(self, receiver: WeightReceiver) -> None:
        """Make all the ranks load the weights that have arrived by HTTP. This runs on rank 0 only."""
        self._http_tensors = receiver.tensors
        self.on_all_ranks(self._share_http_tensors, receiver.version, list(receiver.tensors))

    def _share_http_tensors(self, version: int, names: list[str]) -> None:
        own = self._http_tensors
        tensors: Any = ((name, ranks.broadcast_on_host(own.pop(name, None))) for name in names)
        self._start(IncomingWeights(version, {}, math.inf, tensors, "complete"))
        self.version = version

    def _start(self, incoming: IncomingWeights) -> None:
        if self._incoming:
            self._incoming.state = "abandoned"
        self._incoming = incoming

    def _open_refit(self) -> IncomingWeights:
        if not self._incoming or self._incoming.state != "open":
            raise UserError("no refit is under way")
        return self._incoming
