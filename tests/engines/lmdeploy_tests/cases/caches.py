"""patches/caches/."""

_MORE = "caches.sizes.a_rounded_cache_holds_more_tokens"
_ADDRESS = "caches.store.a_rank_names_itself_by_the_way_to_its_master"

SCENARIOS = {
    "take_quant_policy": (_MORE, "AssertionError: .* bytes for each block|uint8|UINT8|has dtype"),
    "narrow_cache": (_MORE, "AssertionError: .* bytes for each block"),
    "address_towards_master": (_ADDRESS, "AssertionError: the rank took the public route"),
}
ONLY_WHERE_PATCHED = {_ADDRESS}
