"""The softmax family and cross-entropy: time and peak memory."""

from .inputs import FUNCTIONS, LOSS_OPTIONS, OPTIONS, SHAPES, make_call

TILINGS = [((1024, 1000), 1), ((100_000, 10), 1), ((1000, 1024), 0)]


class Shapes:
    params = (FUNCTIONS, ["float32", "float64"], SHAPES)
    param_names = ("function", "dtype", "shape and axis")

    def setup(self, function, dtype, case):
        self.call = make_call(function, {"shape": case[0], "axis": case[1], "dtype": dtype})

    def time_call(self, *_):
        self.call()


class Memory:
    params = ([*FUNCTIONS, "softmax_grad", "log_softmax_grad"], [0, 1])
    param_names = ("function", "axis")

    def setup(self, function, axis):
        self.call = make_call(function, {"shape": (512, 50_257), "axis": axis, "dtype": "float32"})

    def peakmem_call(self, *_):
        self.call()


class Variants:
    """One change each to a plain float32 loss with its gradient."""

    params = (
        [
            *(f"option={option}" for option in OPTIONS + LOSS_OPTIONS),
            *(f"values={values}" for values in ("spread", "masked", "confident")),
            *("dtype=float16", "dtype=bfloat16", "layout=strided", "labels=dense"),
        ],
        TILINGS,
    )
    param_names = ("variant", "shape and axis")

    def setup(self, variant, case):
        name, value = variant.split("=")
        settings = {"shape": case[0], "axis": case[1], "dtype": "float32", name: value}
        self.call = make_call("cross_entropy_and_grad", settings)

    def time_call(self, *_):
        self.call()


class Backward:
    params = (["softmax_grad", "log_softmax_grad"], TILINGS)
    param_names = ("function", "shape and axis")

    def setup(self, function, case):
        self.call = make_call(function, {"shape": case[0], "axis": case[1], "dtype": "float32"})

    def time_call(self, *_):
        self.call()
