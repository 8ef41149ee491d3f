from dataclasses import asdict, replace

import pytest
import torch

from megalign import Outputs


def test_outputs_are_a_dataclass_of_log_probs_and_name_what_a_pass_did_not_give():
    out = replace(Outputs(torch.zeros(1)), logprobs=torch.ones(1))
    assert (out, asdict(out)) == (Outputs(torch.ones(1)), {"logprobs": torch.ones(1)})
    assert repr(out) == "Outputs(logprobs=tensor([1.]))"
    with pytest.raises(AttributeError, match="this pass gave logprobs, not entropy"):
        _ = out.entropy
