"""Balance a pole by PPO and by evolution strategies. Run: python examples/cartpole.py [STEPS]"""

import sys

import playout
from playout.domains.gym import GymConfig

steps = int(sys.argv[1]) if sys.argv[1:] else None  # by default, until the pole stays up

for config in (
    GymConfig(env_id="CartPole-v1", steps=steps),
    GymConfig(env_id="CartPole-v1", steps=steps, learner="es", batch_size=2),
):
    run = playout.train(config)
    print(f"{config.learner}: mean return {run.evaluate().mean_return:.1f}; see {run.path / 'report.html'}")
