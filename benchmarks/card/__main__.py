"""Prints how close a vendor's kernels come to what its card can do: python -m benchmarks.card --vendor V"""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import NamedTuple

from _dlpatch_entry import passive_import

# A plain import would ask for patches.
passive_import()
import torch  # noqa: E402

from benchmarks.card import ops, shapes  # noqa: E402
from benchmarks.card.card import Card  # noqa: E402
from benchmarks.card.decoder import Decoder, cut_to_fit  # noqa: E402
from dlpatch.errors import DlpatchError  # noqa: E402
from dlpatch.kernels import fallbacks  # noqa: E402
from dlpatch.kernels.dispatch import Dispatcher  # noqa: E402
from dlpatch.vendors import registry  # noqa: E402
from dlpatch.vendors.tiers import tiers_of  # noqa: E402


class Ratio(NamedTuple):
    model: str
    what: str
    against: str
    ratio: float
    goal: float = 0.7


def ratios(card: Card, model: shapes.Model, bandwidth: float) -> Iterator[Ratio]:
    plan, name = card.plan, model.name
    for size in plan.batches:
        speed = ops.decode_attention(card, model, size)
        yield Ratio(name, f"decode attention, {size} x {plan.context} tokens", "bandwidth", speed / bandwidth)
    yield Ratio(name, f"norm, {plan.prompt} tokens", "bandwidth", ops.norm(card, model) / bandwidth)
    for size in plan.batches if model.experts else ():
        yield Ratio(name, f"experts, batch {size}", "bandwidth", ops.experts(card, model, size) / bandwidth)
    share = ops.prefill_against_torch(card, model)
    yield Ratio(name, f"prefill attention, {plan.prompt} tokens", "torch's fused attention", share)

    fitting = cut_to_fit(card, model)
    decoder = Decoder(card, fitting)
    seconds = decoder.seconds_per_token(card.context.build)
    with fallbacks.diverted():
        plain = decoder.seconds_per_token(Dispatcher("none", (), card.context.limits).build)
    what = f"decoding, {fitting.layers} of {model.layers} layers, {1 / seconds:.0f} tokens/s"
    yield Ratio(name, what, "reading the weights", decoder.bytes_per_token / bandwidth / seconds)
    yield Ratio(name, what, "the reference", plain / seconds, goal=5)


@torch.inference_mode()
def measure(name: str, plan: shapes.Plan) -> dict:
    vendor = registry.load(name)
    card = Card(vendor, plan)
    bandwidth = card.bandwidth()
    return {
        "vendor": vendor.name,
        "device": card.context.device.name(),
        "dtype": str(card.dtype).removeprefix("torch."),
        "tiers": str(tiers_of(vendor)),
        "bandwidth": bandwidth,
        "ratios": [each._asdict() for model in plan.models for each in ratios(card, model, bandwidth)],
        "fallbacks": [each._asdict() for each in fallbacks.recorded()],
    }


def lines(record: dict) -> Iterator[str]:
    yield f"vendor {record['vendor']} on {record['device']}, {record['dtype']}; kernels: {record['tiers']}"
    yield f"measured bandwidth: {record['bandwidth'] / 1e9:.4g} GB/s\n"
    yield f"{'model':13}{'what':46}{'against':25}{'ratio':>8}{'goal':>6}"
    for each in (Ratio(**fields) for fields in record["ratios"]):
        verdict = "met" if each.ratio >= each.goal else "MISSED"
        yield f"{each.model:13}{each.what:46}{each.against:25}{each.ratio:8.2f}{each.goal:6.1f}  {verdict}"
    yield from (f"fallback of {each['op']}: {each['reason']}" for each in record["fallbacks"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("--vendor", default="cuda", metavar="V")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, which only show that it runs")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args()
    try:
        record = measure(options.vendor, shapes.TOY if options.toy else shapes.REAL)
    except DlpatchError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(json.dumps(record, indent=2) if options.json else "\n".join(lines(record)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
