"""Moves a vendor's device to the host, as the `sitecustomize` of each stand-in folder asks."""

import wrapt


def move_to_host(name):
    def move(module):
        vendor = type(module.vendor)
        vendor.device_type, vendor.collective_backend = "cpu", "gloo"
        module.DRIVER_NODE = __file__

    def give_runtime(module):
        from tests.vendors.stand_ins.runtime import Runtime

        construct = module.GraphDevice.__init__

        def construct_on_stand_in(self, *args, **kwargs):
            construct(self, *args, **kwargs)
            self.api = Runtime({"maca": "CUDAGraph", "camb": "MLUGraph"}[name])

        module.GraphDevice.__init__ = construct_on_stand_in

    wrapt.register_post_import_hook(move, f"dlpatch.vendors.{name}")
    wrapt.register_post_import_hook(give_runtime, "dlpatch.vendors.shared.cuda_like")
