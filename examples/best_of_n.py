"""A method outside the package: raise the likelihood of each prompt's best answers (RAFT, Dong et al., 2023).

megalign train examples/best_of_n.py:BestOfN model=NAME data.train=FILE rewards=math best_of_n.keep=2 output=FOLDER
"""

import numpy as np
from pydantic import PositiveInt

from megalign import PolicyGradient


class BestOfN(PolicyGradient):
    class section(PolicyGradient.section):
        keep: PositiveInt = 1

    lr = 1e-5

    def advantages(self, rewards):
        """1 for the best answers of a prompt, and 0 for the others."""
        return [np.argsort(np.argsort(-group, kind="stable")) < self.settings.keep for group in rewards]
