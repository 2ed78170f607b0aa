"""Models that were written elsewhere, each with its number of norms."""

import diffusers
import jax
import jax.numpy as jnp
import transformers as hf
from flax import linen as nn
from one_module import import_alone
from support import draw

# transformers' T5 passes an argument that JAX has since renamed.
jnp.clip = lambda x, *args, a_max=None, clip=jnp.clip, **k: clip(x, *args or (None, a_max), **k)

KEY, IDS = jax.random.key(0), jnp.arange(24).reshape(2, 12) * 7 % 50
DECODER = dict(vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
DECODER |= dict(num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=64)
T5 = dict(vocab_size=50, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
CAUSAL = dict(
    input_ids=IDS, attention_mask=jnp.ones_like(IDS), position_ids=IDS * 0 + jnp.arange(12)
)
PAIRED = dict(input_ids=IDS, attention_mask=jnp.ones_like(IDS), decoder_input_ids=IDS[::-1])
PAIRED["decoder_attention_mask"] = jnp.ones_like(IDS)
MASKED = CAUSAL | dict(token_type_ids=IDS * 0, head_mask=None)


def transformer(cls, config, inputs):
    def build(dtype):
        model = cls(config, dtype=jnp.dtype(dtype), _do_init=False).module
        variables = jax.jit(lambda: model.init(KEY, **inputs))()
        return variables, lambda variables, _: model.apply(variables, **inputs).logits

    return build


def recurrent_gemma(dtype):
    norm = import_alone("recurrentgemma.jax.layers").RMSNorm(8, dtype=jnp.dtype(dtype))
    model = nn.Sequential([nn.Dense(8, dtype=dtype), norm])
    return model.init(KEY, X), model.apply


def unet(dtype):
    model = diffusers.FlaxUNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(64, 64),
        layers_per_block=1,
        cross_attention_dim=8,
        dtype=jnp.dtype(dtype),
    )
    others = jnp.array([3, 700]), draw(1, (2, 3, 8), dtype)
    variables = jax.jit(model.init)(KEY, X, *others)
    return variables, lambda variables, x: model.apply(variables, x, *others).sample


X = draw(0, (2, 4, 8, 8))
MODELS = {
    "Llama": (transformer(hf.FlaxLlamaForCausalLM, hf.LlamaConfig(**DECODER), CAUSAL), 3),
    "Gemma": (
        transformer(hf.FlaxGemmaForCausalLM, hf.GemmaConfig(**DECODER, head_dim=32), CAUSAL),
        3,
    ),
    "T5": (transformer(hf.FlaxT5ForConditionalGeneration, hf.T5Config(**T5), PAIRED), 7),
    "BERT": (transformer(hf.FlaxBertForMaskedLM, hf.BertConfig(**DECODER), MASKED), 4),
    "RecurrentGemma": (recurrent_gemma, 1),
    "U-Net": (unet, 33),
}
