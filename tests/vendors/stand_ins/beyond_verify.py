"""Runs a vendor's kernels on specs that `verify` has no case for, and prints those that a kernel served."""

import sys

ROUTINGS = {
    "sigmoid": {"scoring": "sigmoid", "renormalize": True},
    "grouped_sigmoid": {"scoring": "sigmoid", "groups": 8, "top_groups": 4},
    "biased_softmax": {"biased": True, "scale": 6.0},
    "grouped_biased_softmax": {"biased": True, "groups": 8, "top_groups": 4, "renormalize": True},
}
GELUS = "gelu", "gelu_tanh"
NAMES = (*ROUTINGS, *GELUS, *(f"experts_{name}" for name in GELUS))


def cases():
    import torch

    from dlpatch.kernels import contracts

    torch.manual_seed(0)
    half = torch.float16
    for name, fields in ROUTINGS.items():
        spec = contracts.RoutingSpec(dtype=half, experts=256, top_k=8, **fields)
        yield (
            name,
            contracts.MoeRouting,
            spec,
            (torch.randn(33, 256), torch.randn(256) / 50 if spec.biased else None),
        )
    # Around -2.7 the two GELUs differ by 5%, far more than their rounding.
    x = torch.full((3, 64), -2.7, dtype=half)
    weights, ids = torch.ones(3, 1), torch.zeros(3, 1, dtype=torch.int32)
    gate_up, down = torch.eye(64, dtype=half)[None], torch.eye(64, 32, dtype=half)[None]
    for name in GELUS:
        yield (
            name,
            contracts.GatedActivation,
            contracts.ActivationSpec(dtype=half, size=32, activation=name),
            (x,),
        )
        spec = contracts.ExpertsSpec(
            dtype=half, experts=1, hidden_size=64, intermediate_size=32, activation=name
        )
        yield f"experts_{name}", contracts.Experts, spec, (x, weights, ids, gate_up, down)


def main(vendor):
    import torch

    from dlpatch.engines.shared.context import Context
    from dlpatch.vendors.registry import load

    context = Context(load(vendor))
    for name, contract, spec, arguments in cases():
        kernel = context.build(contract, spec)
        if type(kernel) is not contract:
            results = [op(*arguments) for op in (kernel, contract(spec, context.limits))]
            if name in ROUTINGS:
                results = [torch.zeros(33, 256).scatter(1, ids.long(), weights) for weights, ids in results]
            torch.testing.assert_close(*results, rtol=5e-3, atol=1e-6)
            print(name)


if __name__ == "__main__":
    main(sys.argv[1])
