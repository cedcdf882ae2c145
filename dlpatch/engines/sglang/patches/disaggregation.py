"""Runs SGLang's prefill and decode modes over dlpatch's transfer, which knows the layers' own caches."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang import compat
from dlpatch.engines.sglang.disaggregation import settings
from dlpatch.engines.sglang.pack import DISAGGREGATION, pack

if TYPE_CHECKING:
    from sglang.srt.disaggregation.decode import DecodePreallocQueue, DecodeRequest
    from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
    from sglang.srt.managers.req import Req

_PREFILL = "sglang.srt.disaggregation.prefill:PrefillBootstrapQueue"
_DECODE = "sglang.srt.disaggregation.decode:DecodePreallocQueue"
_REQUEST = "sglang.srt.managers.req:Req"
_EMPTY_POOL = "It reads only SGLang's own pool, which holds nothing."
_OWN_POOL = "SGLang's transports move raw addresses of its own pool, and each layer has its own caches here."
_NO_REQUEST = "SGLang does not tell a transport which request it serves."
_SCOPE: dict[str, Any] = {
    "versions": compat.NODE_RELEASES,
    "feature": DISAGGREGATION,
    "remove_when": "A platform can bring its own transport, and describe its caches to it.",
}
_PAUSE_SECONDS = 0.002


@pack.wrap(
    "sglang.srt.arg_groups.fields:collect_input_fields",
    reason="The default transport is Mooncake, so nothing tells whether the user named it.",
    **_SCOPE,
)
def tcp_by_default(original: Callable[..., Any], sources: list[type]) -> Any:
    from sglang.srt.arg_groups import choices

    if settings.TCP not in choices.DISAGG_TRANSFER_BACKEND_CHOICES:
        choices.add_disagg_transfer_backend_choices([settings.TCP])
    annotations, defaults, namespaces = original(sources)
    return annotations, defaults | {"disaggregation_transfer_backend": settings.TCP}, namespaces


@pack.wrap(
    "sglang.srt.arg_groups.pipeline:run_resolution_pipeline",
    reason="SGLang's enum of transports lacks TCP, and its host pool would back up an empty cache.",
    **_SCOPE,
)
def resolve_transport(original: Callable[..., None], server_args: Any) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    if server_args.disaggregation_transfer_backend == settings.TCP:
        # Only SGLang reads this. `node.py` reads what the user gave.
        declare_resolution(server_args, "dlpatch", disaggregation_transfer_backend="mooncake")
    if server_args.disaggregation_decode_retraction_backup is None:
        declare_resolution(server_args, "dlpatch", disaggregation_decode_retraction_backup="cpu_tensor")
    original(server_args)


@pack.replace(
    "sglang.srt.distributed.device_communicators.mooncake_transfer_engine"
    ":maybe_init_shared_mooncake_transfer_engine",
    independent="Every other use of Mooncake is refused.",
    reason="A node would need Mooncake even over TCP, and with Mooncake would start a second engine.",
    **_SCOPE,
)
def no_shared_mooncake(*, gpu_id: int) -> None:
    return None


@pack.wrap("sglang.srt.disaggregation.utils:get_kv_class", reason=_OWN_POOL, **_SCOPE)
def transfer_classes(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    from sglang.srt.disaggregation.utils import KVClassType, TransferBackend

    is_probe = transfer_backend is TransferBackend.FAKE
    if class_type is KVClassType.RECEIVER:
        from dlpatch.engines.sglang.disaggregation.receiving import ProbeReceiver, Receiver

        return ProbeReceiver if is_probe else Receiver
    if class_type is KVClassType.SENDER and not is_probe:
        from dlpatch.engines.sglang.disaggregation.sending import Sender

        return Sender
    if class_type is KVClassType.BOOTSTRAP_SERVER:
        # The first rank's lobby has that port, so the front end starts nothing.
        return lambda host, port: None
    return original(transfer_backend, class_type)


@pack.replace(f"{_PREFILL}._init_kv_manager", independent=_EMPTY_POOL, reason=_OWN_POOL, **_SCOPE)
def prefill_manager(self: PrefillBootstrapQueue) -> Any:
    from dlpatch.engines.sglang.disaggregation.sending import PrefillManager

    return PrefillManager(self.scheduler)


@pack.replace(f"{_DECODE}._init_kv_manager", independent=_EMPTY_POOL, reason=_OWN_POOL, **_SCOPE)
def decode_manager(self: DecodePreallocQueue) -> Any:
    from dlpatch.engines.sglang.disaggregation.receiving import DecodeManager

    return DecodeManager(self.scheduler)


@pack.wrap(f"{_PREFILL}.create_sender", reason=_NO_REQUEST, **_SCOPE)
def attach_sender(
    original: Callable[..., None], self: PrefillBootstrapQueue, req: Req, *args: Any, **kwargs: Any
) -> None:
    from dlpatch.engines.sglang.disaggregation.sending import Sender

    original(self, req, *args, **kwargs)
    if isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.attach(req)


@pack.wrap(f"{_DECODE}._create_receiver_and_enqueue", reason=_NO_REQUEST, **_SCOPE)
def attach_receiver(
    original: Callable[..., DecodeRequest], self: DecodePreallocQueue, req: Req, *args: Any, **kwargs: Any
) -> DecodeRequest:
    queued = original(self, req, *args, **kwargs)
    receiver: Any = queued.kv_receiver
    receiver.attach(req)
    return queued


@pack.replace(
    f"{_REQUEST}.offload_kv_cache",
    independent=_EMPTY_POOL,
    reason="A decode node that is short of pages would set a request aside without its cache.",
    **_SCOPE,
)
def back_up_cache(self: Req, req_to_token_pool: Any, token_to_kv_pool_allocator: Any) -> None:
    from sglang.srt.mem_cache.common import RetractionBackup

    from dlpatch.engines.sglang.disaggregation.regions import regions_of

    blocks = regions_of(req_to_token_pool).blocks(self, 0, self.seqlen - 1)
    self.kv.retraction_backup = RetractionBackup(cpu_tensors=blocks.host_copy())


@pack.replace(
    f"{_REQUEST}.load_kv_cache",
    independent=_EMPTY_POOL,
    reason="A request that was set aside would go on without its cache.",
    **_SCOPE,
)
def restore_cache(self: Req, req_to_token_pool: Any, token_to_kv_pool_allocator: Any) -> None:
    from dlpatch.engines.sglang.disaggregation.regions import regions_of

    assert self.kv.retraction_backup is not None
    blocks = regions_of(req_to_token_pool).blocks(self, 0, self.seqlen - 1)
    sum(blocks.fill_from(self.kv.retraction_backup.cpu_tensors))
    self.kv.retraction_backup = None


@pack.wrap(
    "sglang.srt.managers.scheduler_components.request_receiver:SchedulerRequestReceiver.wait_for_progress",
    reason="A node that waits for the other spins, and takes a core and the interpreter from the transfer.",
    versions=compat.NODE_RELEASES,
    feature=DISAGGREGATION,
    remove_when="SGLang sleeps while it waits for a transfer.",
)
def pause_while_waiting(original: Callable[..., None], self: Any) -> None:
    original(self)
    if settings.role():
        time.sleep(_PAUSE_SECONDS)
