"""Generate with an SGLang server."""

import os
from base64 import b64decode
from collections.abc import Sequence
from typing import Any

import httpx2
import numpy as np

from megalign.data.images.image import ImageSpan
from megalign.errors import UserError
from megalign.generation.generator import Completion
from megalign.generation.servers.images import data_urls, with_one_token_per_image
from megalign.generation.servers.inference_server import InferenceServer, ServerDescription, local_config
from megalign.generation.settings import Sampling
from megalign.rpc.endpoint import ApiKey, Endpoint, InputRefusedError, NotFoundError, ServerUnavailableError
from megalign.rpc.protocol import TOKEN
from megalign.run_context import RunContext

MAX_STOP_STRINGS = 32
"""The most stop strings that SGLang accepts. We cut an answer at the others ourselves."""
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
ADMIN_TOKEN = "MEGALIGN_ADMIN_TOKEN"
"""The environment variable that holds SGLang's `--admin-api-key`, if that differs from its `--api-key`."""
ORDINARY_ROUTES = ("/generate", "/tokenize", "/model_info", "/server_info")
"""The routes that take SGLang's `--api-key`. All the others that we call take only its `--admin-api-key`."""


class SglangEndpoint(Endpoint):
    """The HTTP client for an SGLang server that has two keys. It sends each route the key that it takes."""

    def __init__(self, url: str, section: str, timeout: float, retries: int, context: RunContext) -> None:
        super().__init__(url, section, timeout, retries, context)
        token = os.environ.get(ADMIN_TOKEN, "").strip()
        if not (token.isascii() and token.isprintable()):
            raise UserError(f"{ADMIN_TOKEN} must be printable ASCII")
        advice = f"start SGLang with an --admin-api-key, and set {ADMIN_TOKEN} to it"
        key = ApiKey(token or os.environ.get(TOKEN, "").strip(), advice)
        self.admin = Endpoint(url, section, timeout, retries, context, key)

    def request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        send = super().request if path in ORDINARY_ROUTES else self.admin.request
        return send(method, path, **options)

    def close(self) -> None:
        self.admin.close()
        super().close()


class Sglang(InferenceServer):
    """The client of one SGLang server."""

    NAME, CONTEXT_FLAG = "SGLang", "--context-length, and its KV cache"
    VERSION = OLDEST_VERSION = (1, 0)
    IMAGES_ADVICE = "Start it with --enable-multimodal"
    MIN_ROOM = 6

    def describe(self) -> ServerDescription:
        url = self.endpoint.url
        try:
            model = self.endpoint.get("/model_info")
        except NotFoundError:
            raise UserError(
                f"{url} is not an SGLang server, since it has no route /model_info: check rollout.engine"
            ) from None
        info = self.endpoint.get("/server_info")
        self.check_version(info["version"])
        config = local_config(info["model_path"])
        dtype = info["quantization"] or DTYPE_ALIASES.get(info["dtype"], info["dtype"])
        if dtype == "auto":
            stored = config or self.requirements.model.stored_config
            dtype = "bfloat16" if "bfloat16" in (stored.get("dtype"), stored.get("torch_dtype")) else "float16"
        return ServerDescription(
            info["model_path"],
            info["max_req_len"],
            model["weight_version"],
            dtype,
            config | {"model_type": model["model_type"]},
            info["enable_return_routed_experts"],
        )

    def sample(
        self, prompt: list[int], sampling: Sampling, seed: int, images: Sequence[ImageSpan] = ()
    ) -> list[Completion]:
        parameters = self.shared_parameters(sampling) | {
            "max_new_tokens": sampling.max_new_tokens,
            "min_new_tokens": 0,
            "sampling_seed": seed,
            "stop": sampling.stop[:MAX_STOP_STRINGS],
            # In SGLang, this would also disable the stop tokens that we pass.
            "ignore_eos": False,
        }
        body: dict[str, Any] = {"input_ids": prompt, "sampling_params": parameters, "lora_path": self.adapter}
        body |= {"return_logprob": True, "return_routed_experts": sampling.router_replay}
        if images:
            body |= {"input_ids": with_one_token_per_image(prompt, images), "image_data": data_urls(images)}
            body["return_prompt_token_ids"] = True
        try:
            reply = self.endpoint.post("/generate", body)
        except InputRefusedError as error:
            if body["lora_path"] and "LoRA adapter" in str(error):
                raise ServerUnavailableError(f"{error}: the server has lost the run's LoRA adapter") from None
            raise
        replies = reply if isinstance(reply, list) else [reply]
        for each in replies if images else ():
            if each["meta_info"].get("output_token_logprobs"):
                self.check_prompt(prompt, images, each.get("prompt_token_ids"))
        return [self._answer(each["meta_info"], prompt, sampling.router_replay) for each in replies]

    def sleep(self, keep_weights: bool) -> None:
        """Free the server's GPU memory. Its flag `--enable-weights-cpu-backup` decides whether it keeps its weights."""
        # SGLang frees nothing while it has requests, which a cancelled episode may have left behind.
        self.endpoint.request("POST", "/pause_generation", json={"mode": "abort"})
        self.endpoint.request("POST", "/release_memory_occupation", json={})

    def wake(self) -> None:
        self.endpoint.request("POST", "/resume_memory_occupation", json={})
        self.endpoint.request("POST", "/continue_generation", json={})

    def _answer(self, meta_info: dict[str, Any], prompt: list[int], router_replay: bool) -> Completion:
        rows = meta_info.get("output_token_logprobs") or []
        tokens, logprobs = [row[1] for row in rows], [row[0] for row in rows]
        answer = self.completion(tokens, logprobs, meta_info["finish_reason"]["type"], meta_info.get("weight_versions"))
        if not router_replay:
            return answer
        model = self.requirements.model.architecture
        assert model.experts
        experts = np.frombuffer(b64decode(meta_info.get("routed_experts") or ""), np.int32)
        return self.with_experts(answer, prompt, experts.reshape(-1, len(model.layers), model.experts.active))
