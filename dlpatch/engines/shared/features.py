"""The features and model families that every engine's support table answers for, with their titles."""

__all__ = [
    "DENSE",
    "DEPLOYMENT",
    "FAMILIES",
    "FEATURES",
    "LATENT",
    "MIXTURES",
    "OTHER_ATTENTION",
    "QUANTISED",
    "RECURRENT",
    "RUNNING",
    "SAMPLING",
    "SPARSE",
    "SPEECH",
    "TITLES",
    "VISION",
]

SAMPLING = {
    "temperature": "Temperature",
    "top_k": "Top-k",
    "top_p": "Top-p",
    "min_p": "Min-p",
    "seed": "Seeded sampling",
    "n": "Several samples (`n`)",
    "presence_penalty": "Presence penalty",
    "frequency_penalty": "Frequency penalty",
    "repetition_penalty": "Repetition penalty",
    "logit_bias": "Logit bias",
    "bad_words": "Bad words",
    "stop": "Stop words",
    "stop_token_ids": "Stop tokens",
    "min_tokens": "Minimum tokens",
    "logprobs": "Logprobs",
    "prompt_logprobs": "Prompt logprobs",
    "json_schema": "JSON-schema output",
    "regex": "Regex output",
}

RUNNING = {
    "prefix_caching": "Prefix caching",
    "chunked_prefill": "Chunked prefill",
    "preemption": "Cache eviction and preemption",
    "isolation": "A prefill that reads the cache runs alone",
    "fork": "Workers started by fork",
    "spawn": "Workers started by spawn",
    "tensor_parallel": "Tensor parallelism",
}

FEATURES = SAMPLING | RUNNING

DEPLOYMENT = {
    "lora": "LoRA",
    "speculative_decoding": "Speculative decoding",
    "pooling": "Pooling models (embedding, scoring, classification)",
    "quantised_cache": "Quantising the KV cache by an option",
    "pipeline_parallel": "Pipeline parallelism",
    "data_parallel": "Data parallelism",
    "expert_parallel": "Expert parallelism",
    "batch_overlap": "Dual-batch overlap",
    "disaggregation": "Prefill/decode disaggregation",
    "ray": "Ray executor",
    "model_overrides": "Model overrides (`pack.model`)",
}

DENSE = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "mistral": "Mistral (sliding window)"}
MIXTURES = {"qwen3_moe": "Qwen3-MoE", "mixtral": "Mixtral"}
LATENT = {"deepseek_v2": "DeepSeek-V2", "deepseek_v3": "DeepSeek-V3"}
RECURRENT = {
    "qwen3_next": "Qwen3-Next (gated delta)",
    "qwen3_5": "Qwen3.5 (gated delta)",
    "kimi_linear": "Kimi-Linear (gated delta, latent attention)",
    "nemotron_h": "Nemotron-H (Mamba2)",
    "lfm2": "LFM2 (short convolutions)",
}
SPARSE = {"deepseek_v32": "DeepSeek-V3.2 (sparse attention)", "glm_moe_dsa": "GLM-5 (sparse attention)"}
OTHER_ATTENTION = {
    "gpt_oss": "gpt-oss (sinks)",
    "gemma3": "Gemma 3 (windows in some layers)",
    "gemma3n": "Gemma 3n (shared caches)",
    "bloom": "BLOOM (ALiBi)",
}
VISION = {
    "qwen2_vl": "Qwen2-VL",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_5_vision": "Qwen3.5 with images",
    "kimi_k25": "Kimi-K2.5",
    "internvl": "InternVL",
    "gemma3_vision": "Gemma 3 with images",
    "gemma4_vision": "Gemma 4 with images",
    "mistral3": "Mistral 3",
    "glm4v": "GLM-4V",
}
SPEECH = {"qwen2_audio": "Qwen2-Audio", "qwen3_omni": "Qwen3-Omni's thinker"}
QUANTISED = {
    "modelslim": "ModelSlim",
    "compressed_tensors": "compressed-tensors",
    "gptq": "GPTQ",
    "awq": "AWQ",
    "fp8": "FP8",
    "mxfp4": "MXFP4",
    "smooth_quant": "lmdeploy's `smooth_quant`",
}

FAMILIES = DENSE | MIXTURES | LATENT | RECURRENT | SPARSE | OTHER_ATTENTION | VISION | SPEECH | QUANTISED

TITLES = FEATURES | DEPLOYMENT | FAMILIES
