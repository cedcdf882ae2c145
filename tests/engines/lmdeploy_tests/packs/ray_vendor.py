"""A vendor with a Ray resource of its own, whose device must be bound before a worker can use it."""

from dlpatch.vendors.interface import Vendor


class Acme(Vendor):
    name = "acme"
    device_type = "cpu"
    ray_resource = "ACME"

    def detect(self):
        return False

    def device(self):
        import ray

        from dlpatch.vendors.device import Device

        class Bound(Device):
            is_bound = False

            def bind(self, local_rank, local_ranks=1):
                self.is_bound = True

            def memory(self):
                assert self.is_bound or not ray.is_initialized(), "no device is bound"
                return 1 << 30, 1 << 30

        return Bound("cpu")


vendor = Acme()
