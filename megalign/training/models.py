"""Open a run's models, with the heads and the tokens that its method and data need. No weights are fetched."""

import copy
from dataclasses import replace

from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.vocabulary import with_template, with_tokens
from megalign.data.traces import MARKERS
from megalign.training.settings import Run


def open_model(run: Run, name: str, scalar: bool = False) -> Checkpoint:
    checkpoint = Checkpoint.open(name, run.trust_remote_code, scalar)
    if run.data.chat_template:
        return with_template(checkpoint, run.data.chat_template, run.data.template_kwargs)
    return checkpoint


def open_trained(run: Run, name: str) -> Checkpoint:
    scoring = run.wants.scoring
    checkpoint = replace(open_model(run, name, scalar=scoring is not None), scoring=scoring)
    if scoring and scoring.trace and scoring.trace.use_tools and scoring.trace.added_tokens:
        checkpoint = with_tokens(checkpoint, MARKERS)
    if scoring and checkpoint.config.pad_token_id is None and run.wants.rows != "anything":
        # Without one, `transformers` could not score a batch.
        checkpoint = replace(checkpoint, config=copy.deepcopy(checkpoint.config))
        checkpoint.config.pad_token_id = checkpoint.tokenizer().pad_token_id
    return checkpoint
