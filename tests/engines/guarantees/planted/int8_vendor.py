"""A vendor on the host whose W8A8 kernel gives each output the scale of its neighbour."""

from tests.kernels.faulty_vendor import Faulty


class WrongScales(Faulty):
    def kernels(self):
        from dlpatch.kernels.contracts import W8A8Linear

        class ShiftsScales(W8A8Linear):
            def __call__(self, x, packed, bias=None):
                weight, scale = packed
                return super().__call__(x, (weight, scale.roll(1)), bias)

        return [ShiftsScales]


vendor = WrongScales()
