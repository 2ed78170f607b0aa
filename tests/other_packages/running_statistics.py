"""The manual's recipes for Stable-Baselines3 and brax, on those packages' own classes."""

import numpy as np
from one_module import import_alone
from support import assert_close, draw
from test_docs import ROOT, blocks

import jaxnorm

page = {}
for block in blocks(ROOT / "docs" / "moments.md"):
    exec(block, page)
first, second, third = (draw(seed, (9, 3), mean=5.0, spread=1 + seed) for seed in range(3))

sb3 = import_alone("stable_baselines3.common.running_mean_std")
moved, stayed = sb3.RunningMeanStd(shape=(3,)), sb3.RunningMeanStd(shape=(3,))
moved.update(np.float64(first))
page["into_sb3"](jaxnorm.update_moments(page["from_sb3"](moved), second), moved)
moved.update(np.float64(third))
for batch in (first, second, third):
    stayed.update(np.float64(batch))
assert_close(vars(moved), vars(stayed), 1e-6)

brax = import_alone("brax.training.acme.running_statistics")
start = brax.update(brax.init_state({"a": first[0]}), {"a": first})
moments, stayed = jaxnorm.update_moments(page["from_brax"](start), {"a": second}), start
stayed = brax.update(stayed, {"a": second})
assert_close(
    jaxnorm.standardize({"a": third}, moments, epsilon=1e-12), brax.normalize({"a": third}, stayed)
)
moved = page["into_brax"](moments, start)
assert_close(moved, stayed)
assert_close(brax.update(moved, {"a": third}), brax.update(stayed, {"a": third}))

for std_eps in (0.0, 0.5):
    fresh = brax.init_state({"a": first[0]}, std_eps=std_eps)
    for state in (fresh, brax.update(fresh, {"a": first})):
        moments, epsilon = page["from_brax"](state), page["brax_epsilon"](state)
        y = jaxnorm.standardize({"a": third}, moments, epsilon=epsilon)
        assert_close(y, brax.normalize({"a": third}, state))
