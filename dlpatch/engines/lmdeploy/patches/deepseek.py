"""Watches the code of DeepSeek's attention that `layers/deepseek.py` stands in for, or takes apart."""

from dlpatch.engines.lmdeploy.pack import models_of, pack

for _method in ("forward", "_qkv_proj", "_q_proj", "_kv_proj"):
    pack.watch(
        f"lmdeploy.pytorch.models.deepseek_v2:DeepseekV2Attention.{_method}",
        feature=models_of("deepseek_v2"),
        reason="The layer gets a forward that passes the latent and rope parts without joining them.",
    )
