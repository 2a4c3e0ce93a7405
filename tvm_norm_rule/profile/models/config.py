"""What the decoder needs to know of a model, from a preset or a Hugging Face config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...stored import ProfileError
from .presets import PRESETS as PRESETS  # it was released from here
from .presets import config_keys
from .sources import find_source

QUANTIZATIONS = {"q4f16_1": "float16", "q0f16": "float16", "q0bf16": "bfloat16", "q0f32": "float32"}
MAX_LAYERS = 512
MAX_SIZE = 2**21

# For each model type that the decoder describes, what transformers assumes of an absent key.
_GEMMA = {"head_dim": 256, "hidden_act": "gelu_pytorch_tanh"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "gemma": _GEMMA,
    "gemma2": {
        **_GEMMA,
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "gemma3_text": {**_GEMMA, "sliding_window": 4096, "num_key_value_heads": 4},
    "gpt2": {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "max_position_embeddings": 1024},
}
# A nested text_config leaves out even the sizes, where they are its class's defaults.
_NESTED_DEFAULTS = {
    "llama": config_keys("llama", 32, 4096, 11008, 32, 0, 32000) | {"num_key_value_heads": None},
    "mistral": config_keys("mistral", 32, 4096, 14336, 32, 8, 32000),
    "gemma3_text": config_keys("gemma3_text", 26, 2304, 9216, 8, 4, 262208),
}
_OTHER_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "rms_norm_eps",
    "activation_function": "hidden_act",
    "hidden_activation": "hidden_act",
}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_UNDESCRIBED = (
    "num_experts",
    "num_local_experts",
    "add_cross_attention",
    "cross_attention_layers",
    "use_bidirectional_attention",
)
_DECODER_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class ModelConfig:
    family: str
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    eps: float
    activation: str
    windows: tuple[int | None, ...]  # for each layer, how far back it attends
    biases: frozenset[str]  # of "qkv", "o" and "mlp"
    learned_positions: int | None  # how many; None for rotary ones
    score_cap: float | None
    logit_cap: float | None
    ties_embeddings: bool = False  # the last layer uses the first one's table


def load_config(model: str) -> ModelConfig:
    """Load the config of a preset's name, a config.json, or the folder of one."""
    source = find_source(model)
    return config_of(source.keys, source.path)


def config_of(keys: dict[str, Any], path: Path | None) -> ModelConfig:
    try:
        return parse_config(_from_mlc(keys) if "model_config" in keys else keys)
    except ProfileError as error:
        raise ProfileError(f"{path}: {error}") from error


def _from_mlc(keys: dict[str, Any]) -> dict[str, Any]:
    """Turn an mlc-chat-config.json into the config.json that it was made from."""
    if not isinstance(inner := keys["model_config"], dict):
        raise ProfileError("model_config must be an object")
    family = {"gemma3": "gemma3_text"}.get(str(keys.get("model_type")), keys.get("model_type"))
    inner = inner | (inner["text_config"] if isinstance(inner.get("text_config"), dict) else {})
    # mlc-llm writes -1 for what is not set.
    dropped = ("architectures", "text_config")
    own = {name: value for name, value in inner.items() if value != -1 and name not in dropped}
    window = own.get("sliding_window_size")
    positions = own.get("context_window_size")
    renamed = {"sliding_window": window, "max_position_embeddings": positions}
    renamed = {name: value for name, value in renamed.items() if value or family == "mistral"}
    return {**renamed, **own, **({"model_type": family} if family else {})}


def parse_config(data: dict[str, Any]) -> ModelConfig:
    family, keys = _resolve(data)
    is_gpt2 = family == "gpt2"
    hidden = _size(keys, "hidden_size")
    heads = _size(keys, "num_attention_heads")
    kv_heads = _size(keys, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ProfileError(
            f"{heads} attention heads do not divide among {kv_heads} key-value heads"
        )
    if keys.get("head_dim") is None and hidden % heads:
        raise ProfileError(f"hidden_size {hidden} does not divide among {heads} attention heads")
    head_dim = _size(keys, "head_dim", hidden // heads)
    if head_dim % 2 and not is_gpt2:
        raise ProfileError(f"head_dim must be even for rotary positions, not {head_dim}")
    activation = str(keys.get("hidden_act") or "silu")
    if activation not in _ACTIVATIONS:
        raise ProfileError(f"the decoder does not describe the activation {activation!r}")
    biased = {
        "qkv": is_gpt2 or family == "qwen2" or _flag(keys, "attention_bias"),
        "o": is_gpt2 or _flag(keys, "attention_bias"),
        "mlp": is_gpt2 or _flag(keys, "mlp_bias"),
    }
    return ModelConfig(
        family=family,
        hidden=hidden,
        mlp=_size(keys, "intermediate_size", 4 * hidden if is_gpt2 else None),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=_size(keys, "vocab_size"),
        eps=_number(keys, "rms_norm_eps") or 1e-6,
        activation=_ACTIVATIONS[activation],
        windows=_windows(family, keys),
        biases=frozenset(name for name, on in biased.items() if on),
        learned_positions=_size(keys, "max_position_embeddings") if is_gpt2 else None,
        score_cap=_number(keys, "attn_logit_softcapping"),
        logit_cap=_number(keys, "final_logit_softcapping"),
        ties_embeddings=_flag(
            {"tie_word_embeddings": is_gpt2 or "gemma" in family} | keys, "tie_word_embeddings"
        ),
    )


def _resolve(data: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the text decoder's type and its keys, in one spelling and with their defaults."""
    is_nested = isinstance(data.get("text_config"), dict)
    given = data["text_config"] if is_nested else data
    if "model_type" not in given:
        raise ProfileError(f"{'text_config.' if is_nested else ''}model_type is missing")
    family = str(given["model_type"])
    if family not in _DEFAULTS:
        raise ProfileError(
            f"the decoder does not describe the architecture {family!r}, "
            f"only {', '.join(_DEFAULTS)}"
        )
    names = data.get("architectures") or []
    for name in map(str, names if isinstance(names, list) else [names]):
        if not name.endswith(_DECODER_HEADS):
            raise ProfileError(f"the decoder does not describe the architecture {name!r}")
    keys = _DEFAULTS[family] | (_NESTED_DEFAULTS.get(family, {}) if is_nested else {}) | given
    keys |= {
        name: given[other] for other, name in _OTHER_NAMES.items() if given.get(other) is not None
    }
    extras = [key for key in _UNDESCRIBED if keys.get(key)]
    if keys.get("partial_rotary_factor") not in (None, 1):
        extras.append("partial_rotary_factor")
    if extras:
        raise ProfileError(f"the decoder does not describe a {family} model with {extras[0]}")
    return family, keys


def _windows(family: str, keys: dict[str, Any]) -> tuple[int | None, ...]:
    layers = _size(keys, "num_hidden_layers", most=MAX_LAYERS)
    if (kinds := keys.get("layer_types")) is not None:
        known = ("full_attention", "sliding_attention")
        if (
            not isinstance(kinds, list)
            or len(kinds) != layers
            or any(k not in known for k in kinds)
        ):
            raise ProfileError(
                f"layer_types must list {' or '.join(known)} for each of {layers} layers"
            )
        slides = [kind == "sliding_attention" for kind in kinds]
    elif family in ("gemma2", "gemma3_text"):
        period = _size(keys, "sliding_window_pattern", 2 if family == "gemma2" else 6)
        slides = [(layer + 1) % period != 0 for layer in range(layers)]
    elif _flag(keys, "use_sliding_window"):
        first = _size(keys, "max_window_layers", 28, least=0)
        slides = [layer >= first for layer in range(layers)]
    else:
        slides = [family == "mistral"] * layers
    has_window = any(slides) and keys.get("sliding_window") is not None
    window = _size(keys, "sliding_window") if has_window else None
    return tuple(window if slide else None for slide in slides)


def _size(
    keys: dict[str, Any],
    name: str,
    default: int | None = None,
    least: int = 1,
    most: int = MAX_SIZE,
) -> int:
    value = default if keys.get(name) is None else keys[name]
    other = next((f" (or {other})" for other, same in _OTHER_NAMES.items() if same == name), "")
    if value is None:
        raise ProfileError(f"{name}{other} is missing")
    if type(value) not in (int, float) or not least <= value <= most or value % 1:
        raise ProfileError(
            f"{name}{other} must be a whole number from {least} to {most}, not {value!r}"
        )
    return int(value)


def _number(keys: dict[str, Any], name: str) -> float | None:
    value = keys.get(name)
    if value is not None and (type(value) not in (int, float) or not 0 < value < 6e4):
        raise ProfileError(f"{name} must be a number above 0 and below 60000, not {value!r}")
    return value


def _flag(keys: dict[str, Any], name: str) -> bool:
    if keys.get(name) not in (None, True, False):
        raise ProfileError(f"{name} must be true or false, not {keys[name]!r}")
    return bool(keys.get(name))
