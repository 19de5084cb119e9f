"""The softmax family and cross-entropy as each library's users would call them.

Every peer gets its inputs in its own array type, and JAX's results are waited for.
"""

import os

import numpy as np

from ..benchmarks.inputs import make_call, make_inputs, make_options

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def logits(xp, x, options):
    if "scale" in options:
        x = x * options["scale"]
    if "bias" in options:
        x = x + options["bias"]
    if "softcap" in options:
        x = options["softcap"] * xp.tanh(x / options["softcap"])
    return xp.where(options["where"], x, -np.inf) if "where" in options else x


def scipy_call(case):
    import scipy.special

    x, labels = make_inputs(**case.settings)
    options, axis = make_options(**case.settings), case.settings["axis"]
    if x.dtype.itemsize == 2 or case.function.endswith("softmax_grad"):
        return None
    if not case.function.startswith("cross_entropy"):
        run = getattr(scipy.special, case.function)
        return lambda: run(logits(np, x, options), axis=axis)
    if options or labels.shape == x.shape:
        return None
    picks = np.expand_dims(labels, axis)

    def loss_and_grad():
        logp = scipy.special.log_softmax(x, axis)
        picked = np.take_along_axis(logp, picks, axis)
        if case.function == "cross_entropy":
            return -picked.mean()
        grad = np.exp(logp, out=logp)
        np.put_along_axis(grad, picks, np.exp(picked) - 1, axis)
        grad /= picks.size
        return -picked.mean(), grad

    return loss_and_grad


def torch_call(case, compiled=False):
    import torch

    def tensor(value):
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype.name == "bfloat16":
            return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(value)

    x, labels = map(tensor, make_inputs(**case.settings))
    options = {name: tensor(value) for name, value in make_options(**case.settings).items()}
    axis, function = case.settings["axis"], case.function
    if function.endswith("softmax_grad"):
        name = function.removesuffix("_grad")
        y, backward = getattr(torch, name)(x, axis), getattr(torch, f"_{name}_backward_data")
        return None if compiled else lambda: backward(x, y, axis, x.dtype)
    if not function.startswith("cross_entropy"):
        run = getattr(torch, function)
        forward = (
            (lambda x: run(logits(torch, x, options), axis)) if options else lambda x: run(x, axis)
        )
    else:
        if x.ndim > 1 and axis != 1:  # PyTorch wants the classes second
            labels = labels.movedim(axis, 1) if labels.shape == x.shape else labels
            x = x.movedim(axis, 1)
        names = {"class_weight": "weight", "label_smoothing": "label_smoothing"}
        names["ignore_index"] = "ignore_index"
        native = {names[name]: value for name, value in options.items() if name in names}
        if options.keys() & {"bias", "where"} and axis != 1 and x.ndim > 1:
            options = {name: value.movedim(axis, 1) for name, value in options.items()}
        run = torch.nn.functional.cross_entropy

        def forward(x):
            z = logits(torch, x, options) if options else x
            if "sample_weight" in options:
                weights = options["sample_weight"]
                return (run(z, labels, reduction="none") * weights).sum() / weights.sum()
            if "z_loss" in options:
                return (
                    run(z, labels)
                    + options["z_loss"] * (z.logsumexp(min(1, z.ndim - 1)) ** 2).mean()
                )
            return run(z, labels, **native)

    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)
    if function == "cross_entropy_and_grad":
        x.requires_grad_()
        return lambda: torch.autograd.grad(forward(x), x)
    if not (compiled or options or function == "cross_entropy"):
        return lambda: run(x, axis)
    return lambda: forward(x)


def jax_call(case):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    axis, function = case.settings["axis"], case.function
    x, labels = make_inputs(**case.settings)
    options = make_options(**case.settings)
    arrays = {name: value for name, value in options.items() if isinstance(value, np.ndarray)}

    def loss(x, labels, arrays):
        z = logits(jnp, x, options | arrays)
        lse = jax.nn.logsumexp(z, axis)
        if labels.shape == x.shape:
            return -jnp.mean(jnp.sum(labels * jax.nn.log_softmax(z, axis), axis))
        picked = jnp.take_along_axis(z, jnp.expand_dims(labels, axis), axis).squeeze(axis)
        if smoothing := options.get("label_smoothing"):
            picked = (1 - smoothing) * picked + smoothing * z.mean(axis)
        losses = lse - picked + (options["z_loss"] * lse**2 if "z_loss" in options else 0)
        weights = arrays.get("sample_weight")
        if "class_weight" in options:
            weights = arrays["class_weight"][labels]
        if "ignore_index" in options:
            weights = (labels != options["ignore_index"]).astype(x.dtype)
        return jnp.average(losses, weights=weights)

    def forward(x, y, arrays):
        if function == "softmax_grad":
            return y * (x - jnp.sum(y * x, axis, keepdims=True))
        if function == "log_softmax_grad":
            return x - jnp.exp(y) * jnp.sum(x, axis, keepdims=True)
        return getattr(jax.nn, function)(logits(jnp, x, options | arrays), axis)

    losses = {"cross_entropy": loss, "cross_entropy_and_grad": jax.value_and_grad(loss)}
    run = jax.jit(losses.get(function, forward))
    if function not in losses:
        labels = getattr(jax.nn, function[:-5])(x, axis) if function.endswith("_grad") else None
    args = jax.device_put((x, labels, arrays))
    if function == "cross_entropy_and_grad":
        return lambda: run(*args)[1].block_until_ready()
    return lambda: run(*args).block_until_ready()


def onnx_call(case):
    import onnxruntime
    from onnx import helper

    x, labels = make_inputs(**case.settings)
    axis, feed = case.settings["axis"], {"x": x}
    if case.settings.get("option") or x.dtype.name == "bfloat16":
        return None
    if case.function in ("softmax", "log_softmax"):
        name = case.function.title().replace("_", "")
        node = helper.make_node(name, ["x"], ["y"], axis=axis)
    elif case.function == "logsumexp":
        node = helper.make_node("ReduceLogSumExp", ["x"], ["y"], axes=[axis], keepdims=0)
    elif case.function == "cross_entropy" and axis == 1 and labels.shape != x.shape:
        node = helper.make_node("SoftmaxCrossEntropyLoss", ["x", "labels"], ["y"])
        feed["labels"] = labels
    else:
        return None

    def declare(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    declared = [declare(name, array.dtype, array.shape) for name, array in feed.items()]
    graph = helper.make_graph([node], "case", declared, [declare("y", x.dtype, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = THREADS, 3
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return None
    return lambda: session.run(None, feed)


def floor_call(case):
    """A threaded copy into a reused buffer; a threaded read for functions that only reduce."""
    import torch

    x, _ = make_inputs(**case.settings)
    source = torch.ones(max(x.nbytes // 4, 1))
    if case.function in ("logsumexp", "cross_entropy"):
        return source.sum
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


LIBRARIES = {
    "xentops": lambda case: make_call(case.function, case.settings),
    "xentops out=": lambda case: make_call(case.function, case.settings, reuse_output=True),
    "SciPy": scipy_call,
    "PyTorch": torch_call,
    "torch.compile": lambda case: torch_call(case, compiled=True),
    "JAX": jax_call,
    "ONNX Runtime": onnx_call,
    "floor": floor_call,
}
