"""Other people's trainers train a fused model like the original. The argument names one."""

import base64
import io
import json
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close

import jaxnorm


def brax(fuse):
    from brax import envs
    from brax.training.agents.sac import networks, train

    # brax calls a function that JAX has since removed. This is its like for one device.
    jax.device_put_replicated = lambda tree, _: jax.tree.map(lambda a: jnp.asarray(a)[None], tree)

    def network_factory(*args, **kwargs):
        made = networks.make_sac_networks(
            *args, hidden_layer_sizes=(32,), q_network_layer_norm=True, **kwargs
        )
        made.q_network.apply = fuse(made.q_network.apply)
        critics.append(made.q_network)
        return made

    critics = []
    _, params, _ = train.train(
        envs.get_environment("fast"),
        num_timesteps=24,
        episode_length=8,
        batch_size=16,
        learning_rate=1e-3,
        min_replay_size=4,
        max_replay_size=64,
        num_eval_envs=1,
        network_factory=network_factory,
    )
    weights = critics[0].init(jax.random.key(0))
    calls = jaxnorm.explain(critics[0].apply, None, weights, jnp.ones((4, 2)), jnp.ones((4, 1)))
    return params[1], calls


def sbx(fuse):
    from sbx import SAC
    from sbx.common.policies import SimbaSquashedGaussianActor, SimbaVectorCritic

    classes = dict(
        actor_class=fuse(SimbaSquashedGaussianActor), vector_critic_class=fuse(SimbaVectorCritic)
    )
    options = dict(learning_starts=16, batch_size=16, seed=0)
    model = SAC(
        "SimbaPolicy", "Pendulum-v1", policy_kwargs=dict(net_arch=[32], **classes), **options
    )
    model.learn(36).save(file := io.BytesIO())
    assert b"jaxnorm._" not in b"".join(pickles_in(file))
    model, observations = SAC.load(file), np.ones((4, 3), "float32")
    actor = model.policy.actor_state
    calls = jaxnorm.explain(lambda x: actor.apply_fn(actor.params, x).mode(), observations)
    return model.predict(observations, deterministic=True)[0], calls


def pickles_in(file):
    entries = json.loads(zipfile.ZipFile(file).read("data")).values()
    return [
        base64.b64decode(e[":serialized:"])
        for e in entries
        if isinstance(e, dict) and ":serialized:" in e
    ]


def transformers(fuse):
    import optax
    import transformers as hf
    from flax.training.train_state import TrainState

    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    model = hf.FlaxBertForMaskedLM(hf.BertConfig(vocab_size=50, **sizes))
    model._module = fuse(model.module)
    state = TrainState.create(apply_fn=model.__call__, params=model.params, tx=optax.sgd(0.1))
    ids = jnp.arange(24).reshape(2, 12) * 7 % 50

    def loss(params, key):
        logits = state.apply_fn(ids, params=params, dropout_rng=key, train=True).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()

    step = jax.jit(
        lambda state, key: state.apply_gradients(grads=jax.grad(loss)(state.params, key))
    )
    for key in jax.random.split(jax.random.key(0), 20):
        state = step(state, key)
    assert loss(state.params, key) < 0.9 * loss(model.params, key)
    return state.params, jaxnorm.explain(loss, state.params, key)


trainer = {"brax": brax, "sbx": sbx, "transformers": transformers}[sys.argv[1]]
(ours, calls), (theirs, no_calls) = trainer(jaxnorm.fuse), trainer(lambda model: model)
print([(call.layer, call.backend) for call in calls])
assert calls and not no_calls
assert_close(ours, theirs, floor=1)
