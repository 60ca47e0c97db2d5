from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from duologue.layers.transformer import TransformerConfig
from duologue.models.moshi import RQConfig, RQTransformer
from duologue.quantize import quantize_
from duologue.runtime.generator import Generator, Step
from duologue.runtime.sampling import Sampling
from duologue.streams import ABSENT, SAMPLE, Layout, Stream

GREEDY = Sampling(temperature=0)
# Text, the model's two codebooks, and the user's two.
STREAMS = tuple(Stream(size=size, delay=d) for size, d in [(11, 0), (7, 0), (7, 2), (7, 0), (7, 1)])


def test_training_layout():
    layout = Layout((Stream(size=9), Stream(size=8, delay=2)))
    inputs, targets = layout.training_pair(torch.tensor([[[0, 4], [1, 5], [2, 6], [3, 7]]]))
    assert inputs[0].T.tolist() == [[9, 0, 1, 2], [8, 8, 8, 4]]
    assert targets[0].T.tolist() == [[0, 1, 2, 3], [ABSENT, ABSENT, 4, 5]]


def test_delay_line_equals_the_training_layout_and_loses_no_frame():
    layout, frames = Layout(STREAMS), torch.randint(7, (2, 12, 5))
    state, inputs, outputs = layout.init_state(2), [], []
    for frame in frames.unbind(1):
        given, due, state = layout.begin(frame, state)
        whole, state = layout.end(due, state)
        inputs.append(given)
        outputs.append(whole)
    assert torch.equal(torch.stack(inputs, 1), layout.training_pair(frames)[0])
    assert (torch.stack(outputs[:2]) == ABSENT).all()
    assert torch.equal(torch.stack(outputs[2:], 1), frames[:, :-2])


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("schedule", [None, (0, 1)])
def test_generation_picks_what_the_training_forward_predicts(schedule, kernels):
    torch.manual_seed(0)
    temporal = TransformerConfig(width=32, layers=2, heads=2, hidden=48, context=6)
    depth = replace(temporal, context=2, rope_period=None, weight_schedule=schedule, chunk=1)
    config = RQConfig(streams=STREAMS, temporal=temporal, depth=depth)
    model, runner = RQTransformer(config), RQTransformer(config).requires_grad_(False)
    runner.load_state_dict(model.state_dict())
    if kernels:
        quantize_(runner, 32)
    generator = Generator(runner)
    forced = torch.randint(7, (2, 90, 5))
    forced[..., :3] = SAMPLE
    forced[0, 30, 0] = 10
    state, frames = generator.init_state(2), []
    for frame in forced.unbind(1):
        made, state = generator.step(Step(frame, torch.zeros(2, 5), GREEDY, GREEDY), state)
        frames.append(made.frame)
    frames = torch.stack(frames[2:], 1)
    assert torch.equal(frames[..., 3:], forced[:, :-2, 3:])
    assert frames[0, 30, 0] == 10

    inputs, targets = generator.layout.training_pair(frames)
    z, _ = model(inputs)
    logits = [
        model.head(z).flatten(0, 1),
        *model.depth(z.flatten(0, 1), targets.flatten(0, 1)[:, :2]),
    ]
    best = torch.stack([part.argmax(-1) for part in logits], -1).view(2, -1, 3)
    best[0, 30, 0] = 10
    assert torch.equal(best[:, 2:], targets[:, 2:, :3])


def test_sampling_follows_the_tempered_top_k():
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1000, 1, 4)
    uniform = (torch.arange(1000) + 0.5).view(-1, 1, 1) / 1000
    drawn = Sampling(temperature=0.5, top_k=2).draw(logits, uniform)
    assert_close(drawn.flatten().bincount(minlength=4) / 1000, torch.tensor([0, 0.64, 0, 0.36]))
