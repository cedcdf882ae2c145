"""A connector as a user might write one. It keeps the blocks of the last long prompt in memory."""

from dataclasses import dataclass, field

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

TOKENS = 128


@dataclass
class Blocks(KVConnectorMetadata):
    saved: list = field(default_factory=list)
    loaded: list = field(default_factory=list)


class OnePrefix(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.prefix, self.next, self.kept = None, Blocks(), {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_kept = request.prompt_token_ids[:-1][:TOKENS] == self.prefix
        return max(TOKENS - num_computed_tokens, 0) * is_kept, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        ids = blocks.get_block_ids()[0][: TOKENS // self._vllm_config.cache_config.block_size]
        if num_external_tokens:
            self.next.loaded = ids
        elif request.num_prompt_tokens > TOKENS:
            self.prefix, self.next.saved = request.prompt_token_ids[:TOKENS], ids

    def build_connector_meta(self, scheduler_output):
        blocks, self.next = self.next, Blocks()
        return blocks

    def register_kv_caches(self, kv_caches):
        assert kv_caches.keys() == self._kv_cache_config.kv_cache_groups[0].kv_cache_specs.keys()
        self.caches = kv_caches

    def start_load_kv(self, forward_context, **kwargs):
        pass

    def wait_for_layer_load(self, layer_name):
        if ids := self._get_connector_metadata().loaded:
            self.caches[layer_name][ids] = self.kept[layer_name]

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        if ids := self._get_connector_metadata().saved:
            self.kept[layer_name] = kv_layer[ids]

    def wait_for_save(self):
        pass


class OverRdma(OnePrefix):
    @classmethod
    def kv_cache_access(cls, kv_transfer_config):
        return KVCacheAccess.REGISTERS
