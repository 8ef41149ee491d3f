"""The pool of generation servers, on servers whose every token says which weights sampled it."""

import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from megalign.errors import ServersLostError, UserError, WorkerError
from megalign.generation import server_pool
from megalign.generation.continuation import join
from megalign.generation.generator import Completion, Request, RequestQueue
from megalign.generation.remote import RemoteGenerator
from megalign.generation.server_pool import ServerPool
from megalign.generation.servers.generation_server import Aborted, ContextFullError, GenerationServer
from megalign.generation.settings import Sampling
from megalign.platform import ranks
from megalign.rpc import endpoint
from megalign.rpc.endpoint import Endpoint, InputRefusedError, ServerUnavailableError
from megalign.run_context import RunContext

WAIT = 60
START, MIXED = 1, 99
"""The token that a server writes with its starting weights, and with a mix of two versions."""


class CountingServer(GenerationServer):
    """Its weights are one number, which it writes as every token. It writes only while it has a budget of tokens."""

    def __init__(self, name="a", budget=1e9, aborts=False, retries=2):
        # Nothing is ever sent to this endpoint.
        super().__init__(Endpoint(f"http://127.0.0.1:1/{name}", "rollout", 1, retries, RunContext()), [])
        self.budget, self.aborts = budget, aborts
        self.weights, self.label, self.is_dead, self.refit_faults = START, -1, False, 0
        self.requests, self.written, self.changed = [], 0, threading.Condition()

    def check(self):
        if self.is_dead:
            raise ServerUnavailableError(f"{self.endpoint.url} is down")

    def generate(self, request):
        with self.changed:
            self.requests.append(request)
            self.changed.notify_all()
            tokens, labels, label, kind = [], [], self.label, Completion
            while len(tokens) < request.sampling.max_new_tokens:
                assert self.changed.wait_for(lambda: self.written < self.budget or self.is_dead, WAIT)
                self.check()
                if self.aborts and self.label != label:
                    kind = Aborted
                    break
                tokens.append(self.weights)
                labels.append(self.label)
                self.written += 1
                self.changed.notify_all()
            return [kind(tokens, [-1.0] * len(tokens), "length", labels)] * request.sampling.samples

    def set(self, **values):
        with self.changed:
            vars(self).update(values)
            self.changed.notify_all()

    def wait_until(self, condition):
        with self.changed:
            assert self.changed.wait_for(condition, WAIT)


class Sender:
    """A refit that fails leaves a server with mixed weights under its old label, and lets it write on."""

    def __init__(self, *servers):
        self.servers, self.refits = servers, 0

    def send(self, weights, version, indices, pause):
        ((_, number),), failures = weights, {}
        self.refits += 1
        for index in indices:
            if (server := self.servers[index]).is_dead:
                failures[index] = ServerUnavailableError("it is down")
            elif server.refit_faults:
                written = server.written
                server.set(weights=MIXED, budget=1e9, refit_faults=server.refit_faults - 1)
                server.wait_until(lambda: server.written > written or not server.requests)  # noqa: B023
                failures[index] = ServerUnavailableError("the refit broke off")
            else:
                server.set(weights=number, label=version)
        return failures

    def close(self):
        pass


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for module, name in [
        (ranks, "POLL_SECONDS"),
        (server_pool, "FIRST_BACKOFF_SECONDS"),
        (endpoint, "FIRST_BACKOFF_SECONDS"),
    ]:
        monkeypatch.setattr(module, name, 0.005)


@contextmanager
def generator_on(*servers, batch_size=256):
    """Yield a generator whose servers have the weights 10, as the version 0."""
    with closing(RemoteGenerator(ServerPool(servers, batch_size), Sender(*servers), RunContext())) as generator:
        generator.check()
        generator.refit([("weight", 10)], 0)
        yield generator


def request_for(tokens, samples=1, prompt=(5,), **more):
    return Request(list(prompt), Sampling(max_new_tokens=tokens, samples=samples), (7,), **more)


@pytest.mark.parametrize("aborts", [False, True], ids=["kept", "aborted"])
def test_an_answer_continues_through_refits_and_each_token_has_its_version(aborts):
    with generator_on(server := CountingServer(budget=2, aborts=aborts)) as generator:
        future = generator.submit(request_for(6))
        for version, written, budget in [(1, 2, 3), (3, 3, 6)]:
            server.wait_until(lambda: server.written == written)  # noqa: B023
            generator.refit([("weight", 10 + version)], version)
            server.set(budget=budget)
        (answer,) = generator.wait(future)
    assert answer == Completion([10, 10, 11, 13, 13, 13], [-1.0] * 6, "length", [0, 0, 1, 3, 3, 3])
    sent = [(each.prompt, each.sampling.max_new_tokens) for each in server.requests]
    assert sent == [([5], 6), ([5, 10, 10], 4), ([5, 10, 10, 11], 3)][: 3 if aborts else 1]
    assert len({each.seed for each in server.requests}) == len(sent)


def test_the_aborted_answers_of_a_group_continue_with_random_numbers_of_their_own():
    with generator_on(server := CountingServer(budget=1, aborts=True)) as generator:
        future = generator.submit(request_for(2, samples=3))
        server.wait_until(lambda: server.written)
        generator.refit([("weight", 11)], 1)
        server.set(budget=9)
        assert [answer.tokens for answer in generator.wait(future)] == [[10, 11]] * 3
    assert len({each.seed for each in server.requests}) == 4


def test_an_answer_that_is_aborted_at_the_end_of_the_context_ends_there():
    class Short(CountingServer):
        def generate(self, request):
            if len(request.prompt) > 2:
                raise ContextFullError("no room")
            return super().generate(request)

    with generator_on(server := Short(budget=2, aborts=True)) as generator:
        future = generator.submit(request_for(4))
        server.wait_until(lambda: server.written == 2)
        generator.refit([("weight", 11)], 1)
        server.set(budget=9)
        assert generator.wait(future) == [Completion([10, 10], [-1.0] * 2, "length", [0, 0])]
        with pytest.raises(ContextFullError):
            generator.wait(generator.submit(request_for(1, prompt=[5] * 3)))


def test_a_server_that_aborts_a_cancelled_request_has_not_failed():
    class Sleepy(CountingServer):
        def generate(self, request):
            answers = super().generate(request)
            return [Aborted([], [], "length", [])] if request.prompt == [0] else answers

    with generator_on(server := Sleepy(budget=0, retries=0), batch_size=1) as generator:
        future = generator.submit(request_for(1, prompt=[0]))
        server.wait_until(lambda: server.requests)
        future.cancel()
        server.set(budget=9)
        assert generator.wait(generator.submit(request_for(1)))[0].tokens == [10]


def test_a_stop_string_that_spans_an_abort_ends_the_answer():
    request = Request([0, 0], Sampling(stop=("bc",)), (0,))
    first = Aborted(list(b"ab"), [-1.0, -2.0], "length", [0, 0], np.zeros((3, 1, 1), np.int16))
    second = Aborted(list(b"cde"), [-3.0, -4.0, -5.0], "length", [1, 1, 1], np.ones((6, 1, 1), np.int16))
    joined = join(request, first, second, SimpleNamespace(decode=lambda tokens, **_: bytes(tokens).decode()))
    assert joined == Completion(list(b"abc"), [-1.0, -2.0, -3.0], "stop", [0, 0, 1])
    assert joined.experts.ravel().tolist() == [1, 1, 1, 1]


def test_no_answer_comes_from_a_refit_that_failed_halfway():
    with generator_on(server := CountingServer(budget=2)) as generator:
        future = generator.submit(request_for(4))
        server.wait_until(lambda: server.written == 2)
        server.set(refit_faults=1)
        generator.refit([("weight", 11)], 1)
        (answer,) = generator.wait(future)
    # The first attempt did finish, on the mixed weights and under a label that was valid.
    assert server.written == 8
    assert (answer.tokens, answer.versions) == ([11] * 4, [1] * 4)


def test_a_server_that_restarts_gets_the_weights_again_while_the_ranks_wait():
    with generator_on(server := CountingServer()) as generator:
        server.set(weights=START, label=-1)
        answers = generator.generate([[5], [6]], Sampling(max_new_tokens=2))
        assert [answer.tokens for (answer,) in answers] == [[10, 10]] * 2
        assert generator.transfer.refits == 2

        generator.refit([("weight", 11)])
        assert generator.generate([[5]], Sampling(max_new_tokens=1)) == [[Completion([11], [-1.0], "length")]]


def test_a_server_that_ignores_refits_is_noticed():
    with generator_on(server := CountingServer()) as generator:
        generator.transfer = SimpleNamespace(send=lambda *_: {}, close=lambda: None)
        generator.refit([("weight", 11)], 1)
        with pytest.raises(ServersLostError, match=r"has lost this run's weights.*after 2 retries \(rollout.retries\)"):
            generator.wait(generator.submit(request_for(1)))
    assert len(server.requests) == 3


def test_a_dead_servers_requests_move_to_another_and_the_run_stops_when_none_is_left():
    first, second = CountingServer("first", budget=0), CountingServer("second")
    with generator_on(first, second) as generator:
        future = generator.submit(request_for(1))
        first.wait_until(lambda: first.requests)
        first.set(is_dead=True)
        assert generator.wait(future)[0].tokens == [10]

        second.set(is_dead=True)
        future = generator.submit(request_for(1))
        with pytest.raises(ServersLostError, match=r"first is down.*second is down") as raised:
            generator.wait(future)
        assert raised.value.status == 75

        first.set(is_dead=False, budget=9)
        generator.refit([("weight", 11)], 1)
        assert generator.wait(future)[0].tokens == [11]


def test_a_refused_request_fails_alone_and_a_malformed_reply_drops_the_server():
    class Fussy(CountingServer):
        def generate(self, request):
            if request.prompt == [400]:
                raise InputRefusedError("too long")
            return [] if request.prompt == [0] else super().generate(request)

    with generator_on(Fussy()) as generator:
        with pytest.raises(WorkerError, match="too long"):
            generator.wait(generator.submit(request_for(1, prompt=[400])))
        assert generator.wait(generator.submit(request_for(1)))[0].tokens == [10]
        assert generator.transfer.refits == 1
        with pytest.raises(ServersLostError, match=r"unexpected format.*did not give 1 answers"):
            generator.wait(generator.submit(request_for(1, prompt=[0])))


def test_a_server_gets_at_most_a_batch_and_a_cancelled_request_is_never_sent():
    with generator_on(server := CountingServer(budget=0), batch_size=5) as generator:
        futures = [generator.submit(request_for(1, samples=2, prompt=[number])) for number in range(4)]
        server.wait_until(lambda: len(server.requests) == 2)
        futures[2].cancel()
        server.set(budget=9)
        for number in (0, 1, 3):
            generator.wait(futures[number])
    assert sorted(each.prompt for each in server.requests) == [[0], [1], [3]]


def test_later_turns_go_to_the_server_of_their_session():
    servers = CountingServer("first", budget=0), CountingServer("second", budget=0)
    with generator_on(*servers) as generator:
        futures = [generator.submit(request_for(1, session=(session,))) for session in (1, 2, 2, 2, 3, 1)]
        for server in servers:
            server.set(budget=9)
        for future in futures:
            generator.wait(future)
    assert [sorted(each.session[0] for each in server.requests) for server in servers] == [[1, 1, 3], [2, 2, 2]]


def test_serving_answers_requests_independently_and_cancels_the_rest_at_the_end():
    slow, fast, queue, results = CountingServer("slow", budget=0), CountingServer("fast"), RequestQueue(), Future()

    def episodes():
        stuck = queue.submit(request_for(1))
        results.set_result((stuck, [queue.submit(request_for(turn)).result(WAIT)[0].tokens for turn in (1, 2)]))
        queue.close()

    with generator_on(slow, fast) as generator:
        threading.Thread(target=episodes, daemon=True).start()
        generator.serve(queue)
        stuck, turns = results.result()
        assert (stuck.cancelled(), turns) == (True, [[10], [10, 10]])
    slow.set(budget=1)


def test_generating_needs_a_refit_unless_the_servers_keep_their_weights():
    server, sampling = CountingServer(), Sampling(max_new_tokens=1)
    with pytest.raises(UserError, match="call refit first"):
        RemoteGenerator(ServerPool([server], 8), Sender(server), RunContext()).generate([[5]], sampling)
    with closing(RemoteGenerator(ServerPool([server], 8, keep_weights=True), None, RunContext())) as generator:
        generator.refit(())
        assert generator.generate([[5]], sampling) == [[Completion([START], [-1.0], "length")]]
