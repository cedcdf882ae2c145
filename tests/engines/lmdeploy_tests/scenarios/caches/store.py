"""The connector for Mooncake Store, as far as it needs no Mooncake."""

import json
import tempfile
from types import SimpleNamespace
from unittest import mock


def a_rank_names_itself_by_the_way_to_its_master():
    from lmdeploy.messages import KVTransferConfig
    from lmdeploy.pytorch.kv_connector.mooncake.store import worker

    store = mock.Mock(**{"setup.return_value": 0})
    with (
        tempfile.NamedTemporaryFile("w") as file,
        mock.patch.object(worker, "_get_local_hostname", return_value="the public route"),
    ):
        json.dump({"metadata_server": "P2PHANDSHAKE", "master_server_address": "127.0.0.1:1"}, file)
        file.flush()
        transfer = KVTransferConfig(
            kv_connector="MooncakeStoreConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"mooncake_config_path": file.name},
        )
        cache = SimpleNamespace(kv_transfer_config=transfer, states_shapes=[], window_size=-1, block_size=16)
        worker.MooncakeStoreWorker(cache, store_factory=lambda: store)
    assert store.setup.call_args.args[0] == "127.0.0.1", "the rank took the public route"
