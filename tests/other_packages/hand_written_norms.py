"""`audit` and `patch` keep the loss and gradients of models that were written elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import transformers as hf
from flax import linen as nn
from one_module import import_alone
from support import draw

import jaxnorm
from jaxnorm.linen import audit, patch

# transformers' T5 passes an argument that JAX has since renamed.
jnp.clip = lambda x, *args, a_max=None, clip=jnp.clip: clip(x, *args or (None, a_max))

IDS = jnp.arange(24).reshape(2, 12) * 7 % 50
DECODER = dict(vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
DECODER |= dict(num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=64)
T5 = dict(vocab_size=50, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
CAUSAL = dict(
    input_ids=IDS, attention_mask=jnp.ones_like(IDS), position_ids=IDS * 0 + jnp.arange(12)
)
PAIRED = dict(input_ids=IDS, attention_mask=jnp.ones_like(IDS), decoder_input_ids=IDS[::-1])
PAIRED["decoder_attention_mask"] = jnp.ones_like(IDS)


def models(dtype):
    """Each with the arguments of its call, and the number of its norms."""
    for cls, config, inputs, norms in [
        (hf.FlaxLlamaForCausalLM, hf.LlamaConfig(**DECODER), CAUSAL, 3),
        (hf.FlaxGemmaForCausalLM, hf.GemmaConfig(**DECODER, head_dim=32), CAUSAL, 3),
        (hf.FlaxMistralForCausalLM, hf.MistralConfig(**DECODER, sliding_window=32), CAUSAL, 3),
        (hf.FlaxT5ForConditionalGeneration, hf.T5Config(**T5), PAIRED, 7),
        (hf.FlaxLongT5ForConditionalGeneration, hf.LongT5Config(**T5, local_radius=3), PAIRED, 7),
    ]:
        yield cls(config, dtype=dtype, _do_init=False).module, inputs, norms
    norm = import_alone("recurrentgemma.jax.layers").RMSNorm(64, dtype=dtype)
    yield nn.Sequential([nn.Embed(50, 64, dtype=dtype), norm]), dict(inputs=IDS), 1


def loss_and_gradient(model, variables, inputs):
    def loss(variables):
        y = model.apply(variables, **inputs)
        logits = getattr(y, "logits", y).astype("float32")
        return -jnp.mean(jax.nn.log_softmax(logits) * jax.nn.one_hot(IDS, logits.shape[-1]))

    value, grads = jax.jit(jax.value_and_grad(loss))(variables)
    return np.float64(value), np.concatenate(
        [np.float64(g).ravel() for g in jax.tree.leaves(grads)]
    )


def both_ways(model, inputs, norms):
    """The loss and the gradient with the norms switched, and as they were."""
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), **inputs))
    report = audit(model, shapes, **inputs)
    print(report)
    assert report.ok and [row.status for row in report.rows] == ["recognized"] * norms
    leaves, structure = jax.tree.flatten(shapes)
    drawn = [draw(i, a.shape, a.dtype, a.ndim == 1, 0.1) for i, a in enumerate(leaves)]
    variables, patched = structure.unflatten(drawn), patch(model, adapters=report.adapters)
    assert len(jaxnorm.explain(patched.apply, variables, **inputs)) == norms
    return [loss_and_gradient(m, variables, inputs) for m in (patched, model)]


def distances(got, want):
    return np.array(
        [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, want, strict=True)]
    )


for single, half in zip(models(jnp.float32), models(jnp.bfloat16), strict=True):
    ours, exact = both_ways(*single)
    assert all(distances(ours, exact) < 2e-5)
    # Rounding to bfloat16 moves either model by its own amount, so both are held to float32's.
    ours, theirs = (distances(result, exact) for result in both_ways(*half))
    print("in bfloat16, ours is off by", ours, "and the original by", theirs)
    assert all(ours < 1.25 * theirs + 2**-8)

holder = hf.FlaxLlamaForCausalLM(hf.LlamaConfig(**DECODER), _do_init=False)
shapes = {"params": holder.params_shape_tree}
holder._module = patch(holder.module, adapters=audit(holder.module, shapes, **CAUSAL).adapters)
assert len(jaxnorm.explain(lambda params: holder(IDS, params=params), shapes["params"])) == 3
