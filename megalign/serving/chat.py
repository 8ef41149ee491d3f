"""Serve a policy worker's model through OpenAI's chat completions API, so that an agent can be tried on it."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from aiohttp import web
from anyio.from_thread import start_blocking_portal

from megalign.data.chat import ChatEncoder
from megalign.errors import UserError, as_user_error
from megalign.generation.generator import Request, Submit
from megalign.generation.settings import Sampling
from megalign.rollout.agents.api import ApiError, ChatRequest, ChatResult, ContextExceeded
from megalign.rollout.agents.endpoint import ChatEndpoint


@contextmanager
def serve_chat(
    model_name: str,
    encoder: ChatEncoder,
    context: int,
    submit: Submit,
    host: str,
    port: int,
    api_key: str | None,
    other_routes: Sequence[web.RouteDef] = (),
) -> Iterator[str]:
    """Answer requests on a background thread, and yield the API's base URL. Without `api_key`, anyone may call.

    `context` is the maximum number of tokens in a call, prompt included. No other thread may use `encoder`'s tokenizer.
    """
    endpoint = ChatEndpoint(model_name, encoder, host, port)
    endpoint.other_routes += other_routes
    handler = partial(_answer, encoder.limited_to(context), context, submit)
    with ExitStack() as stack:
        if api_key:
            stack.enter_context(endpoint.session(handler, api_key))
        else:
            endpoint.keyless = handler
        portal = stack.enter_context(start_blocking_portal())
        with as_user_error(f"serve the chat API on {host}, port {port}"):
            stack.enter_context(portal.wrap_async_context_manager(endpoint))
        yield endpoint.base_url


async def _answer(encoder: ChatEncoder, context: int, submit: Submit, request: ChatRequest) -> ChatResult:
    prompt = encoder.with_variables(request.template_kwargs).encode_prompt_with_images(request.messages, request.tools)
    if (room := context - len(prompt.tokens)) <= 0:
        raise ContextExceeded(f"This model's maximum context length is {context} tokens, and the messages fill it.")
    limit = min(request.max_tokens or room, room)
    sampling = Sampling(samples=request.n, max_new_tokens=limit, stop=request.stop, **request.sampling)
    seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
    answers = submit(Request(prompt.tokens, sampling, (seed,), images=prompt.images))
    try:
        return ChatResult(prompt.tokens, await asyncio.wrap_future(answers))
    except UserError as error:
        raise ApiError(str(error), code="invalid_value") from error
