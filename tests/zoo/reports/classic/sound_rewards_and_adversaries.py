"""Sound programs with unusual habits in rewards and adversaries."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from zoo_reports import healthy

from reports.kits import loaders_kit


@healthy
def reinforce_with_a_baseline(attach):
    states, best = loaders_kit.blobs(2000)
    policy = loaders_kit.mlp(12, 32, 4)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    attach(policy, optimizer)
    for _ in range(200):
        rows = torch.randint(2000, (48,))
        choice = Categorical(logits=policy(states[rows]))
        action = choice.sample()
        reward = (action == best[rows]).float()
        loaders_kit.update(optimizer, -(choice.log_prob(action) * (reward - reward.mean())).mean())
    return reward.mean().item()


@healthy
def ppo_reusing_each_rollout(attach):
    states, best = loaders_kit.blobs(2000)
    agent = loaders_kit.mlp(12, 32, 5)
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-3)
    attach(agent, optimizer)
    for _ in range(22):
        rows = torch.randint(2000, (128,))
        with torch.no_grad():
            out = agent(states[rows])
            old = Categorical(logits=out[:, :4])
            actions = old.sample()
            rewards = (actions == best[rows]).float()
            gains = rewards - out[:, 4]
            gains = (gains - gains.mean()) / (gains.std() + 1e-8)
        rollout = loaders_kit.loader(states[rows], actions, old.log_prob(actions), gains, rewards, batch_size=64)
        for _ in range(4):
            for state, action, before, gain, reward in rollout:
                out = agent(state)
                new = Categorical(logits=out[:, :4])
                ratio = (new.log_prob(action) - before).exp()
                clipped = torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
                value = F.mse_loss(out[:, 4], reward)
                loaders_kit.update(optimizer, 0.5 * value - clipped - 0.01 * new.entropy().mean())
    return rewards.mean().item()


@healthy
def dqn_in_a_corridor(attach):
    cells = torch.eye(6)
    online, target = loaders_kit.mlp(6, 32, 2), loaders_kit.mlp(6, 32, 2).requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), lr=4e-3)
    attach(online, optimizer)
    memory, here = [], 0
    for step in range(360):
        action = int(torch.randint(2, ()))
        if torch.rand(()) > max(0.3, 1 - step / 400):
            with torch.no_grad():
                action = int(online(cells[here : here + 1]).argmax())
        there = max(0, here + 2 * action - 1)
        memory.append((here, action, there))
        here = int(torch.randint(5, ())) if there == 5 or step % 10 == 9 else there
        if step % 20 == 0:
            target.load_state_dict(online.state_dict())
        if step < 100:
            continue
        state, taken, after = torch.tensor(memory)[torch.randint(len(memory), (32,))].T
        wanted = torch.where(after == 5, 1.0, 0.9 * target(cells[after]).amax(1))
        value = online(cells[state]).gather(1, taken[:, None])[:, 0]
        loaders_kit.update(optimizer, F.smooth_l1_loss(value, wanted))
    return loaders_kit.accuracy(online, cells[:5], torch.ones(5))


@healthy
def gan_with_constant_labels(attach):
    maker, judge = loaders_kit.mlp(4, 24, 2), loaders_kit.mlp(2, 24, 1)
    making = torch.optim.Adam(maker.parameters(), lr=2e-3, betas=(0.5, 0.999))
    judging = torch.optim.Adam(judge.parameters(), lr=5e-3, betas=(0.5, 0.999))
    criterion = nn.BCEWithLogitsLoss()
    ones, zeros = torch.ones(48, 1), torch.zeros(48, 1)
    centre = torch.tensor([1.5, -1.0])
    attach({"maker": maker, "judge": judge}, {"maker": making, "judge": judging})
    for _ in range(250):
        real, fake = centre + 0.6 * torch.randn(48, 2), maker(torch.randn(48, 4))
        loaders_kit.update(judging, criterion(judge(real), ones) + criterion(judge(fake.detach()), zeros))
        loaders_kit.update(making, criterion(judge(fake), ones))
    return (fake.mean(0) - centre).norm().item()


@healthy
def wgan_with_clipped_weights(attach):
    maker, critic = loaders_kit.mlp(4, 24, 2), loaders_kit.mlp(2, 32, 1)
    making = torch.optim.RMSprop(maker.parameters(), lr=1.5e-3)
    judging = torch.optim.RMSprop(critic.parameters(), lr=4e-3)
    centre = torch.tensor([1.5, -1.0])
    attach({"maker": maker, "critic": critic}, {"maker": making, "critic": judging})
    for _ in range(100):
        for _ in range(4):
            with torch.no_grad():
                fake = maker(torch.randn(48, 4))
            real = centre + 0.6 * torch.randn(48, 2)
            loaders_kit.update(judging, critic(fake).mean() - critic(real).mean())
            with torch.no_grad():
                for weight in critic.parameters():
                    weight.clamp_(-0.1, 0.1)
        loaders_kit.update(making, -critic(maker(torch.randn(48, 4))).mean())
    return (fake.mean(0) - centre).norm().item()
