"""The configuration of the model to train: sizes from its start, and streams from the recipe."""

from dataclasses import replace

from duologue.audio import FRAME_SECONDS
from duologue.checkpoints.kyutai_config import KyutaiConfig, feed_forward_for, with_depth_steps
from duologue.layers.transformer import TransformerConfig
from duologue.train.dialogue.batches import text_delay_frames
from duologue.train.dialogue.recipe import DialogueRecipe, Sizes


def new_settings(sizes: Sizes, backbone: TransformerConfig | None = None) -> KyutaiConfig:
    """A dialogue model of these sizes, around a Llama-family backbone if there is one."""
    t, k = backbone or sizes, sizes.codebooks
    settings = KyutaiConfig(
        dim=t.width,
        num_layers=t.layers,
        num_heads=t.heads,
        hidden_scale=(feed_forward_for(t.width, t.hidden) + 0.5) / t.width,  # it is rounded down
        context=sizes.context,
        n_q=2 * k,
        dep_q=k,
        delays=(0, *[0, *[1] * (k - 1)] * 2),
        depformer_dim=sizes.depth_width,
        depformer_num_layers=sizes.depth_layers,
        depformer_num_heads=sizes.depth_heads,
        depformer_dim_feedforward=feed_forward_for(sizes.depth_width, sizes.depth_hidden),
        depformer_low_rank_embeddings=sizes.depth_rank,
        depformer_weights_per_step_schedule=None if sizes.per_step_weights else (0,) * k,
    )
    if backbone is None:
        return settings
    b, repeat = backbone, backbone.heads // (backbone.kv_heads or backbone.heads)
    return replace(
        settings,
        kv_repeat=repeat,
        depformer_kv_repeat=1 if repeat > 1 else None,
        max_period=float(b.rope_period or settings.max_period),
        norm="rms_norm",
        norm_eps=None if b.norm_eps == 1e-5 else b.norm_eps,
        head_size=None if b.head_size == b.width / b.heads else b.head_size,
        rope_slowdown=b.rope_slowdown,
    )


def with_streams(s: KyutaiConfig, recipe: DialogueRecipe) -> KyutaiConfig:
    """Dialogue, speech-to-text or text-to-speech: the text's delay decides."""
    k, seconds = max(s.spoken_codebooks, s.heard_codebooks), recipe.text_delay_seconds
    delay = text_delay_frames(s) if seconds is None else round(seconds / FRAME_SECONDS)
    seconds = round(abs(delay) * FRAME_SECONDS, 2)
    acoustic = recipe.acoustic_delay
    if acoustic is None:
        acoustic = max(s.delays) if s.dep_q else 1
    side = (0, *[acoustic] * (k - 1))
    new = replace(s, stt_config={}, tts_config={})
    if recipe.temperature is not None:
        sampling = dict.fromkeys(("temp", "temp_text"), recipe.temperature)
        new = replace(new, lm_gen_config=s.lm_gen_config | sampling)
    if delay > 0:
        stt = s.stt_config | {"audio_delay_seconds": seconds}
        new = replace(new, model_type="stt", n_q=k, delays=(0,) * (1 + k), stt_config=stt)
        return with_depth_steps(new, 0)
    if delay < 0:
        was_two = s.tts_config.get("channels") == 2 and recipe.user == "optional"
        sides = 2 if recipe.user == "required" or was_two else 1
        tts = {"audio_delay": seconds} | ({"channels": 2} if sides == 2 else {})
        # Guidance compares with what it says without its text. The paper's duet has none.
        if sides == 2 or not recipe.text_mask_share:
            tts["guidance"] = 1.0
        new = replace(
            new, model_type="tts", n_q=sides * k, delays=(0, *side * sides), tts_config=tts
        )
        return with_depth_steps(new, sides * k)
    kind = "personaplex" if s.model_type == "personaplex" else "moshi"
    new = replace(new, model_type=kind, n_q=2 * k, delays=(0, *side, *side))  # type: ignore[arg-type]
    predicts_user = s.dep_q == 2 * k or (recipe.user_weight > 0 and not recipe.lora.rank)
    return with_depth_steps(new, 2 * k if predicts_user else k)
