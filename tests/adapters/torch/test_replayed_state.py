"""What a replay takes for a random generator."""

import numpy as np
import torch

from trainprobe.adapters.common.replay import is_generator


def test_a_gans_generator_is_no_random_generator():
    class Generator(torch.nn.Linear):
        pass

    candidates = Generator(2, 2), torch.Generator(), np.random.default_rng(), np.random.RandomState()
    assert list(map(is_generator, candidates)) == [False, True, True, True]
