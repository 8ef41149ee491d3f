"""Generate with a vLLM server."""

from base64 import b64decode
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np

from megalign.data.images.image import ImageSpan
from megalign.errors import UserError
from megalign.generation.generator import Completion
from megalign.generation.servers.images import data_urls, with_placeholders
from megalign.generation.servers.inference_server import InferenceServer, ServerDescription, local_config
from megalign.generation.settings import Sampling
from megalign.rpc.endpoint import NotFoundError, ServerUnavailableError

MAX_STOP_STRINGS = 4
"""The most stop strings that vLLM accepts. We cut an answer at the others ourselves."""


def logprobs_modes(sampling: Sampling) -> list[str]:
    """Return the values of `--logprobs-mode` that give log-probs after the temperature and before top-k and top-p.

    vLLM applies either all three or none of them.
    """
    modes = ["processed_logprobs"] if sampling.top_p == 1 and not sampling.top_k else []
    return [*modes, "raw_logprobs"] if sampling.temperature == 1 else modes


class Vllm(InferenceServer):
    """The client of one vLLM server."""

    NAME, CONTEXT_FLAG = "vLLM", "--max-model-len"
    VERSION, OLDEST_VERSION = (0, 36), (0, 35)
    IMAGES_ADVICE = "Images need vLLM 0.36 or later, started without --language-model-only"

    def describe(self) -> ServerDescription:
        url, get = self.endpoint.url, self.endpoint.get
        try:
            self.check_version(get("/version")["version"])
        except NotFoundError:
            raise UserError(
                f"{url} is not a vLLM server, since it has no route /version: check rollout.engine"
            ) from None
        served = get("/v1/models")["data"][0]
        name, context = served["root"], served["max_model_len"]
        try:
            label = get("/weight_info")["weight_version"]
        except NotFoundError:
            if self.target:
                raise UserError(f"{url} has no routes for a refit: start it with VLLM_SERVER_DEV_MODE=1") from None
            label = None
        if not self.target:
            return ServerDescription(name, context, label)
        config = get("/server_info?config_format=json")["vllm_config"]
        model = config["model_config"]
        if model["logprobs_mode"] not in (modes := logprobs_modes(self.requirements.sampling)):
            raise UserError(f"for this rollout's sampling, start {url} with --logprobs-mode {modes[0]}")
        dtype = model["quantization"] or model["dtype"].removeprefix("torch.")
        returns_experts = config["aux_output_config"]["enable_return_routed_experts"]
        return ServerDescription(name, context, label, dtype, local_config(name), returns_experts)

    def sample(
        self, prompt: list[int], sampling: Sampling, seed: int, images: Sequence[ImageSpan] = ()
    ) -> list[Completion]:
        parameters = self.shared_parameters(sampling) | {
            "max_tokens": sampling.max_new_tokens,
            "seed": seed,
            "stop": sampling.stop[:MAX_STOP_STRINGS],
            # With this, only our own stop tokens end an answer.
            "ignore_eos": True,
            "watermarking": False,
            "logprobs": 0,
        }
        if images:
            return self._sample_with_images(prompt, images, parameters, sampling.router_replay)
        body = parameters | {"prompt": prompt, "return_weight_versions": self.target is not None}
        return [
            self._answer(choice, choice["logprobs"]["token_logprobs"], prompt, sampling.router_replay)
            for choice in self._post_prompt("/v1/completions", body)["choices"]
        ]

    def sleep(self, keep_weights: bool) -> None:
        self.endpoint.post(f"/sleep?level={1 if keep_weights else 2}")

    def wake(self) -> None:
        self.endpoint.post("/wake_up")

    def _sample_with_images(
        self, prompt: list[int], images: Sequence[ImageSpan], parameters: dict[str, Any], router_replay: bool
    ) -> list[Completion]:
        """Sample through the only route that takes token ids with images, which vLLM's development mode turns on."""
        body = {
            "token_ids": with_placeholders(prompt, images, self.requirements.model.image_processor, self.tokenizer),
            "content_parts": [{"type": "image_url", "url": url} for url in data_urls(images)],
            "sampling_params": parameters,
        }
        reply = self._post_prompt("/inference/v1/generate", body)
        # A request that a refit has aborted before it began has no answer to distrust.
        if any(choice["token_ids"] for choice in reply["choices"]):
            self.check_prompt(prompt, images, reply.get("prompt_token_ids"))
        return [
            self._answer(choice, [each["logprob"] for each in choice["logprobs"]["content"]], prompt, router_replay)
            for choice in reply["choices"]
        ]

    def _post_prompt(self, route: str, body: dict[str, Any]) -> Any:
        try:
            return self.endpoint.post(route, body | {"model": self.adapter, "return_token_ids": True})
        except NotFoundError as error:
            raise ServerUnavailableError(f"{error}: the server has lost the run's LoRA adapter") from None

    def _answer(
        self, choice: dict[str, Any], logprobs: list[float], prompt: list[int], router_replay: bool
    ) -> Completion:
        answer = self.completion(choice["token_ids"], logprobs, choice["finish_reason"], choice.get("weight_versions"))
        if not router_replay:
            return answer
        encoded = choice["routed_experts"]
        experts = np.load(BytesIO(b64decode(encoded)), allow_pickle=False) if encoded else np.empty(0, np.int16)
        return self.with_experts(answer, prompt, experts)
