"""Says which kinds of speculation run, and what they ask of the memory. It imports SGLang only late."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.arguments import flag_of
from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.releases import Member, is_installed
from dlpatch.engines.shared.resources.cache_size import Demand
from dlpatch.env import logger

if TYPE_CHECKING:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from dlpatch.engines.shared.context import Context

__all__ = [
    "ALGORITHMS",
    "COUNTS_DRAFTS",
    "DFLASH",
    "RELEASES",
    "SPECULATION",
    "algorithm",
    "check_options",
    "draft_tokens",
    "has_trees",
    "offer_backend",
    "seeds_of",
    "with_drafts",
]

RELEASES = ">=0.5.23"
#: SGLang turns NEXTN into EAGLE.
ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM", "DFLASH")
SPECULATION = pack.feature(
    "speculative decoding",
    entries=["sglang.srt.speculative.base_spec_worker:BaseSpecWorker"],
    code=[f"{__package__}.{part}" for part in ("accepting", "backend", "graphs", "slots", "states", "trees")],
)
DFLASH = pack.feature(
    "DFlash",
    entries=["sglang.srt.speculative.dflash_worker_v2:DFlashWorkerV2"],
    code=[f"{__package__}.blocks"],
)

_INFO = "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo"
#: Without it, the penalties and `min_new_tokens` count one token a step, so such requests accept no draft.
COUNTS_DRAFTS = Member(pack.uses(f"{_INFO}.penalties", versions=">=1"))
_SEEDS = Member(pack.uses(f"{_INFO}.sampling_seeds", versions=">=1", feature=SPECULATION))
_EARLY_SEEDS = Member(pack.uses(f"{_INFO}.sampling_seed", versions="<1"))

_EXACT = "dlpatch accepts a draft only where the model's own draw is that token."
_SAME_KERNELS = "The drafter runs on the model's kernels, with a cache of the model's dtype."
#: The options that must keep their defaults, and why.
_FIXED = {
    "speculative_accept_threshold_single": _EXACT,
    "speculative_accept_threshold_acc": _EXACT,
    "speculative_use_rejection_sampling": _EXACT,
    "speculative_use_block_verification": _EXACT,
    "speculative_draft_attention_backend": _SAME_KERNELS,
    "speculative_draft_kv_cache_dtype": _SAME_KERNELS,
    "speculative_moe_a2a_backend": _SAME_KERNELS,
    "speculative_draft_model_quantization": "The format of a quantised drafter is read from its files.",
    "speculative_draft_window_size": "The drafter attends as its config says.",
    "speculative_adaptive": "The graphs and the caches are made for one number of drafts.",
    "enable_multi_layer_eagle": "Its worker launches Triton kernels that have no stand-ins.",
}
#: The options that do not go with speculation, and why.
_UNCONNECTED = {
    "pp_size": "The adapter does not pass drafts from one stage to the next.",
    "enable_hierarchical_cache": "SGLang would keep a second store on the host, for the drafter's own pool.",
    "disaggregation_mode": "No test has moved a drafter's cache and its first drafts between nodes.",
    "enable_two_batch_overlap": "The adapter does not cut a step with drafts in two.",
}
for _name in _FIXED:
    pack.uses(f"sglang.srt.arg_groups.fields.spec:Spec.{_name}", versions=RELEASES, feature=SPECULATION)


def check_options(args: Any, given: Collection[str]) -> None:
    """Raises `UnsupportedError` for speculation that cannot run. `given` names the options that are set."""
    if not (name := args.speculative_algorithm):
        return
    if not is_installed("sglang", RELEASES):
        SUPPORT.refuse("speculative decoding before release 0.5.23", "Upgrade SGLang.")
    if name.upper() not in ALGORITHMS:
        SUPPORT.refuse(f"`--speculative-algorithm {name}`", f"The choices are {', '.join(ALGORITHMS)}.")
    if name.upper() == "DFLASH" and is_installed("sglang", "<1"):
        SUPPORT.refuse("DFlash before release 1.0", "Its drafter mixes dtypes there. Upgrade SGLang.")
    for option, why in _FIXED.items():
        if option in given:
            SUPPORT.refuse(f"`{flag_of(option)}`", f"{why} Leave the option out.")
    for option, what in _UNCONNECTED.items():
        if option in given:
            SUPPORT.refuse(f"speculative decoding with `{flag_of(option)}`", f"{what} Leave out one of them.")
    _keep_to_one_stream()
    if args.enable_custom_logit_processor and is_installed("sglang", "<1"):
        SUPPORT.refuse(
            "speculative decoding with `--enable-custom-logit-processor` before release 1.0",
            "These releases verify drafts without the processors. Upgrade SGLang.",
        )


def _keep_to_one_stream() -> None:
    from sglang.srt.environ import envs

    if envs.SGLANG_ENABLE_OVERLAP_PLAN_STREAM.get():
        logger.warning(
            "SGLANG_ENABLE_OVERLAP_PLAN_STREAM has no effect: a step is planned on the model's stream."
        )
        envs.SGLANG_ENABLE_OVERLAP_PLAN_STREAM.set(False)


def offer_backend(name: str) -> None:
    """Lets a drafter have the backend. SGLang would put FlashInfer in place of one that it does not list."""
    from sglang.srt.arg_groups.choices import add_draft_attention_backend_choices

    add_draft_attention_backend_choices([name])


def algorithm() -> SpeculativeAlgorithm:
    from sglang.srt.runtime_context import get_spec
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    return SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)


def draft_tokens() -> int:
    """Returns how many tokens of each request a step verifies, the last accepted one included."""
    from sglang.srt.runtime_context import get_spec

    return int(get_spec().speculative_num_draft_tokens) if algorithm().is_some() else 1


def has_trees() -> bool:
    """Says whether drafts may branch. Those of n-grams always may, as each length of match adds its own."""
    from sglang.srt.runtime_context import get_spec

    return bool(algorithm().is_ngram() or (algorithm().is_some() and get_spec().speculative_eagle_topk > 1))


def seeds_of(sampling_info: object) -> Any:
    """Returns a batch's seeds, or None."""
    return _SEEDS.read(sampling_info, _EARLY_SEEDS.read(sampling_info))


def with_drafts(demand: Demand, context: Context) -> Demand:
    """Returns what a step needs once each draft has its row."""
    if algorithm().is_none():
        return demand
    from sglang.srt.runtime_context import get_spec

    rows = demand.step_sequences * draft_tokens()
    # SGLang gives a request the slots of two steps ahead.
    ahead = 2 * max(draft_tokens(), get_spec().speculative_num_steps * get_spec().speculative_eagle_topk)
    # A drafter has graphs for its first step and for the later ones.
    models = 1 if algorithm().is_ngram() or algorithm().is_dflash() else 3
    return replace(
        demand,
        step_sequences=rows,
        step_tokens=max(demand.step_tokens, rows),
        reserved_blocks=demand.reserved_blocks + (ahead - 1) // demand.block_size,
        graph_sizes=context.graph_sizes(rows) * models if demand.graph_sizes else [],
    )
