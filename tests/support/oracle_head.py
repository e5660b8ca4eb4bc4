"""Soft labels and a projection's loss in NumPy's float64, and the checks against them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from harness import F32, assert_within, gradient_bound, normal, real_type, result_bound, wide
from oracle_softmax import Prediction, capped, log_probabilities, textbook_loss

import jaxnorm


def soft_prediction(shape, dtype=F32, label_type=None, **options):
    """Its labels sum to about 2, and a third of them are 0."""
    labels = np.maximum(normal(shape, seed=1, mean=0.4), 0) * 3 / shape[-1]
    return Prediction(normal(shape, dtype, std=3), labels.astype(label_type or dtype), options)


@np.errstate(all="ignore")
def _check_soft(problem, cotangents, loss, logsumexp, dlogits, dlabels):
    dtype, real = problem.logits.dtype, real_type(problem.logits.dtype)
    cap, smoothing = problem.options.get("soft_cap"), problem.options.get("label_smoothing", 0)
    z, slope = capped(wide(problem.logits), cap)
    logs = log_probabilities(z, -1)
    target = wide(problem.labels) * (1 - smoothing) + smoothing / z.shape[-1]
    present = np.where((target == 0) & (z == -np.inf), 0, logs)
    dloss, dlogsumexp = (wide(cotangent)[..., None] for cotangent in cotangents)
    of_p = np.exp(logs) * (dloss * target.sum(-1, keepdims=True) + dlogsumexp)
    sizes = np.nan_to_num(np.abs(target * present).sum(-1), posinf=0)
    terms = np.exp(logs) * (
        np.abs(dloss * np.abs(target).sum(-1, keepdims=True)) + np.abs(dlogsumexp)
    )

    assert (loss.dtype, dlogits.dtype, dlabels.dtype) == (real, dtype, problem.labels.dtype)
    allowance = 4 * float(np.finfo(real).eps) * (cap or 0)
    bound = result_bound(real) + allowance
    assert_within(loss, -(target * present).sum(-1), bound, (), np.maximum(sizes, 1), "loss")
    assert_within(logsumexp, z.max(-1) - logs.max(-1), bound, (), 1, "logsumexp")
    terms = np.nan_to_num(terms + np.abs(dloss * target))
    want = (of_p - dloss * target) * slope
    assert_within(dlogits, want, gradient_bound(dtype) + allowance, -1, terms, "dlogits")
    bound = max(gradient_bound(dlabels.dtype), gradient_bound(real)) + allowance
    assert_within(dlabels, -dloss * (1 - smoothing) * present, bound, -1, np.abs(dloss), "dlabels")


def check_soft_losses(backend, *problems):
    function = backend.bind(jaxnorm.cross_entropy)

    def run(problem, logits, labels, cotangents):
        results, pull_back = jax.vjp(
            lambda *a: function(*a, return_logsumexp=True, **problem.options), logits, labels
        )
        return *results, *pull_back(cotangents)

    cotangents = [
        tuple(normal(p.logits.shape[:-1], real_type(p.logits.dtype), seed) for seed in (4, 5))
        for p in problems
    ]
    arrays = [p.logits for p in problems], [p.labels for p in problems], cotangents
    results = backend.run(lambda *a: [*map(run, problems, *a)], *arrays)
    for problem, given, found in zip(problems, cotangents, results, strict=True):
        _check_soft(problem, given, *found)


@dataclasses.dataclass
class Head:
    """x and the kernel hold small multiples of 1/4, so every type has their product exactly."""

    x: np.ndarray
    kernel: np.ndarray
    labels: np.ndarray
    bias: np.ndarray | None
    weights: np.ndarray | None
    options: dict

    @classmethod
    def draw(cls, shape, dtype=F32, bias=False, weights=False, **options):
        """`shape` is the logits'."""
        rng, (*tokens, classes) = np.random.default_rng(0), shape
        x, kernel = (rng.integers(-5, 6, s) / 4 for s in ((*tokens, 8), (8, classes)))
        return cls(
            x.astype(dtype),
            (kernel.T if options.get("class_axis") == 0 else kernel).astype(dtype),
            Prediction.draw(shape).labels,
            normal((classes,), real_type(dtype), 2) if bias else None,
            np.maximum(normal(tokens, real_type(dtype), 3, 0.7), 0) if weights else None,
            options,
        )

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def differentiated(self):
        return self.x, self.kernel, self.bias, self.weights

    def cotangent(self):
        shape = self.labels.shape if self.options.get("reduction") == "none" else ()
        return normal(shape, real_type(self.x.dtype), 4, 2)


@np.errstate(all="ignore")
def textbook_head(head):
    """The loss, and each gradient with the size of its terms."""
    options, is_table = head.options, head.options.get("class_axis") == 0
    x, kernel = wide(head.x), wide(head.kernel).T if is_table else wide(head.kernel)
    logits = x @ kernel + (0 if head.bias is None else wide(head.bias))
    weights = np.where(head.labels == options.get("ignore_index"), 0, 1.0)
    weights = weights * (1 if head.weights is None else wide(head.weights))
    labels, z_loss = np.where(weights == 0, 0, head.labels), options.get("z_loss", 0)
    shared = {name: options[name] for name in ("label_smoothing", "soft_cap") if name in options}
    losses, total, *_ = textbook_loss(logits, labels, weights, weights, **shared)
    losses = np.where(weights == 0, 0, losses + z_loss * total**2)

    reduction, cotangent = options.get("reduction", "mean"), wide(head.cotangent())
    divisor = (weights.sum() or np.inf) if reduction == "mean" else 1
    loss = weights * losses if reduction == "none" else (weights * losses).sum() / divisor
    dloss = cotangent * weights / divisor
    *_, dlogits, sizes = textbook_loss(logits, labels, dloss, 2 * z_loss * total * dloss, **shared)
    dweights = np.where(
        weights == 0, 0, cotangent * (losses - loss * (reduction == "mean")) / divisor
    )

    def gradients(x, kernel, d):
        tokens = tuple(range(x.ndim - 1))
        dkernel = np.tensordot(x, d, (tokens, tokens))
        return d @ kernel.T, dkernel.T if is_table else dkernel, d.sum(tokens)

    spreads = map(np.sqrt, gradients(x**2, kernel**2, sizes**2))
    pairs = zip(gradients(x, kernel, dlogits), spreads, strict=True)
    return loss, [*pairs, (dweights, np.abs(cotangent * losses / divisor))]


def check_heads(backend, *heads):
    function = backend.bind(jaxnorm.linear_cross_entropy)

    def run(head, arrays, labels, cotangent):
        def call(x, kernel, bias, weights):
            return function(x, kernel, labels, bias, weights=weights, **head.options)

        loss, pull_back = jax.vjp(call, *arrays)
        return loss, call(*arrays), pull_back(cotangent)

    arrays = zip(*((h.differentiated(), h.labels, h.cotangent()) for h in heads), strict=True)
    with jax.default_matmul_precision("float32"):  # The bounds leave out the products' error.
        results = backend.run(lambda *a: [*map(run, heads, *a)], *arrays)
    for head, (*losses, found) in zip(heads, results, strict=True):
        dtype, real, (loss, wants) = head.x.dtype, real_type(head.x.dtype), textbook_head(head)
        allowance = (
            8 * float(jnp.finfo(real).eps) * (head.bias is not None or "soft_cap" in head.options)
        )
        for got in losses:
            assert got.dtype == real
            assert_within(got, loss, result_bound(real) + allowance, (), 1, "loss")
        names = ("dx", "dkernel", "dbias", "dweights")
        for name, got, (want, sizes) in zip(names, found, wants, strict=True):
            if got is not None:
                assert_within(got, want, gradient_bound(dtype), None, np.nan_to_num(sizes), name)
