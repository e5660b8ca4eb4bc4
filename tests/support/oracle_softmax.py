"""The textbook softmax and cross-entropy in NumPy's float64, and the checks against them."""

import dataclasses

import jax
import numpy as np
from harness import (
    F32,
    assert_summed_gradient,
    assert_within,
    gradient_bound,
    normal,
    real_type,
    result_bound,
    wide,
)

import jaxnorm


def capped(t, soft_cap):
    """The value and the slope."""
    if soft_cap is None:
        return t, 1
    return soft_cap * np.tanh(t / soft_cap), 1 - np.tanh(t / soft_cap) ** 2


def log_probabilities(logits, axis):
    below = logits - logits.max(axis, keepdims=True)
    return below - np.log(np.exp(below).sum(axis, keepdims=True))


@dataclasses.dataclass
class Attention:
    x: np.ndarray
    bias: np.ndarray | None = None
    where: np.ndarray | None = None
    scale: np.ndarray | None = None  # Traced. A fixed one is among the options.
    options: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def draw(cls, shape, dtype=F32, bias=None, where=None, bias_type=None, traced=None, **options):
        return cls(
            normal(shape, dtype, std=3),
            None if bias is None else normal(bias, bias_type or dtype, 1),
            None if where is None else normal(where, seed=2) > -0.5,
            None if traced is None else np.asarray(traced, real_type(dtype)),
            options,
        )

    def with_x(self, x):
        return dataclasses.replace(self, x=x)


class Softmax:
    @np.errstate(all="ignore")
    def __init__(self, log, x, bias, where, axis=-1, scale=1.0, soft_cap=None, causal=False, **_):
        self.log, self.axis, self.scale = log, axis, float(scale)
        self.kept = np.broadcast_to(True if where is None else where, x.shape)
        if causal:
            self.kept = self.kept & np.tri(*x.shape[-2:], dtype=bool)
        self.x = np.where(self.kept, wide(x), 0)
        logits, self.cap_slope = capped(self.x * self.scale, soft_cap)
        logits = np.where(self.kept, logits + (0 if bias is None else wide(bias)), -np.inf)
        logs = np.where(self.kept, log_probabilities(logits, axis), -np.inf)
        self.p = np.exp(logs)
        self.y = logs if log else self.p
        rounded = scale != 1 or bias is not None or soft_cap is not None
        largest = np.abs(np.where(self.p > 1e-12, logits, 0)).max(initial=0)
        self.allowance = 4 * float(np.finfo(real_type(x.dtype)).eps) * largest * rounded

    @np.errstate(all="ignore")
    def backward(self, dy):
        """The logits' gradient, and the size of its terms."""
        d = np.where(self.kept, wide(dy), 0) * (1 if self.log else self.p)
        spread = np.where(self.kept, self.p * d.sum(self.axis, keepdims=True), 0)
        return np.where(self.kept, d - spread, 0), np.nan_to_num(np.abs(d) + np.abs(spread))


def check_softmax(backend, name, *problems):
    """Checks y and every gradient. The problems share one compiled program."""
    function = backend.bind(getattr(jaxnorm, name))

    def run(problem, arrays, where, dy):
        def call(x, bias, scale):
            traced = {} if scale is None else {"scale": scale}
            return function(x, where=where, bias=bias, **traced, **problem.options)

        y, pull_back = jax.vjp(call, *arrays)
        return y, pull_back(dy)

    dys = [normal(p.x.shape, p.options.get("dtype", p.x.dtype), 4) for p in problems]
    arrays, wheres = [(p.x, p.bias, p.scale) for p in problems], [p.where for p in problems]
    results = backend.run(lambda *a: [*map(run, problems, *a)], arrays, wheres, dys)
    for problem, dy, (y, (dx, dbias, dscale)) in zip(problems, dys, results, strict=True):
        x, traced = problem.x, {} if problem.scale is None else {"scale": problem.scale}
        want = Softmax(
            name == "log_softmax", x, problem.bias, problem.where, **traced, **problem.options
        )
        assert (y.dtype, dx.dtype) == (dy.dtype, x.dtype)
        bound = max(result_bound(y.dtype), result_bound(real_type(x.dtype))) + want.allowance
        assert_within(y, want.y, bound, want.axis, float(want.log), "y")
        dlogits, terms = want.backward(dy)
        bound = max(gradient_bound(x.dtype), gradient_bound(y.dtype)) + want.allowance
        dscaled = dlogits * want.cap_slope
        assert_within(dx, dscaled * want.scale, bound, want.axis, terms * abs(want.scale), "dx")
        if dbias is not None:
            assert_summed_gradient(dbias, dlogits, problem.bias, bound, "dbias", terms)
        if dscale is not None:
            assert_summed_gradient(
                dscale, dscaled * want.x, problem.scale, bound, "dscale", terms * want.x
            )


@dataclasses.dataclass
class Prediction:
    logits: np.ndarray
    labels: np.ndarray
    options: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def draw(cls, shape, dtype=F32, **options):
        labels = np.random.default_rng(1).integers(shape[-1], size=shape[:-1], dtype=np.int32)
        labels.flat[:2] = [shape[-1] - 1, 0][: labels.size]
        return cls(normal(shape, dtype, std=3), labels, options)


@np.errstate(all="ignore")
def textbook_loss(
    logits, labels, dloss, dlogsumexp, label_smoothing=0.0, ignore_index=None, soft_cap=None
):
    """The loss, the log-sum-exp, the gradient, and the size of its terms."""
    z, slope = capped(wide(logits), soft_cap)
    logs, classes = log_probabilities(z, -1), z.shape[-1]
    is_label = np.arange(classes) == labels[..., None]
    target = is_label * (1 - label_smoothing) + label_smoothing / classes
    ignored, known = labels == ignore_index, is_label.any(-1)
    loss = np.where(
        ignored, 0, np.where(known, -np.where(target > 0, target * logs, 0).sum(-1), np.nan)
    )
    weight = np.where(ignored, 0, np.where(known, wide(dloss), np.nan))[..., None]
    other, p = wide(dlogsumexp)[..., None], np.exp(logs)
    gradient = np.where(
        (weight == 0) & (other == 0), 0, (weight * (p - target) + other * p) * slope
    )
    terms = np.nan_to_num(np.abs(weight) * (p + target) + np.abs(other) * p)
    return loss, z.max(-1) - logs.max(-1), gradient, terms


def check_losses(backend, *problems):
    function = backend.bind(jaxnorm.cross_entropy)

    def run(problem, logits, labels, cotangents):
        results, pull_back = jax.vjp(
            lambda z: function(z, labels, return_logsumexp=True, **problem.options), logits
        )
        return *results, *pull_back(cotangents)

    cotangents = [
        tuple(normal(p.labels.shape, real_type(p.logits.dtype), seed) for seed in (4, 5))
        for p in problems
    ]
    arrays = [p.logits for p in problems], [p.labels for p in problems], cotangents
    results = backend.run(lambda *a: [*map(run, problems, *a)], *arrays)
    for problem, given, (loss, logsumexp, gradient) in zip(
        problems, cotangents, results, strict=True
    ):
        dtype, real = problem.logits.dtype, real_type(problem.logits.dtype)
        *wants, want_gradient, terms = textbook_loss(
            problem.logits, problem.labels, *given, **problem.options
        )
        assert (loss.dtype, logsumexp.dtype, gradient.dtype) == (real, real, dtype)
        largest = min(
            problem.options.get("soft_cap") or 0, np.abs(wide(problem.logits)).max(initial=0)
        )
        allowance = 4 * float(np.finfo(real).eps) * largest
        assert_within(loss, wants[0], result_bound(real) + allowance, (), 1, "loss")
        assert_within(logsumexp, wants[1], result_bound(real) + allowance, (), 1, "logsumexp")
        assert_within(
            gradient, want_gradient, gradient_bound(dtype) + allowance, -1, terms, "dlogits"
        )
