"""Times whole training steps and a decode step, on jaxnorm and on the best form of plain JAX."""

import argparse
import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from . import inputs, report, timing
from .models import MODELS, OURS, Model, decode, draw_weights, plain_norms

_BLOCKS = 2
_DECODE_LAYERS, _DECODE_WIDTH, _DECODE_ROWS = 32, 4096, (1, 8, 64)


def _figures(programs: list[Any], args: Any, by_wall_time: bool = False) -> list[dict[str, Any]]:
    calls = {i: partial(program, *args) for i, program in enumerate(programs)}
    timings = timing.measure(calls, by_wall_time)
    return [
        {**timings[i]._asdict(), "temporary bytes": program.memory_analysis().temp_size_in_bytes}
        for i, program in enumerate(programs)
    ]


def _row(name: str, shape: tuple[int, ...], ours: Any, *plain: Any) -> dict[str, Any]:
    fastest = min(plain, key=lambda figures: figures["seconds"])
    return {"step": name, "input": shape, "jaxnorm": ours, "plain": fastest}


def train(name: str, model: Model, shape: tuple[int, ...], dtype: Any) -> dict[str, Any]:
    blocks = [draw_weights(model.shapes(shape[-1]), dtype, seed) for seed in range(_BLOCKS)]
    args = (blocks, *inputs.draw(("activation", "key"), shape, dtype))
    programs = [
        jax.jit(jax.value_and_grad(partial(model.loss, ops), (0, 1))).lower(*args).compile()
        for ops in (OURS, *model.plain_forms)
    ]
    return _row(name, shape, *_figures(programs, args))


def decode_rows(dtype: Any) -> list[dict[str, Any]]:
    shapes = {"scale": (_DECODE_WIDTH,), "matrix": (_DECODE_WIDTH, _DECODE_WIDTH)}
    layers = [draw_weights(shapes, dtype, seed) for seed in range(_DECODE_LAYERS)]
    # The default leaves such rows to XLA on a GPU. The second row says whether it should.
    native = dataclasses.replace(
        OURS, add_rms_norm=partial(OURS.add_rms_norm, implementation="native")
    )
    rows = []
    for count in _DECODE_ROWS:
        (x,) = inputs.draw(("activation",), (count, _DECODE_WIDTH), dtype)
        programs = [
            jax.jit(partial(decode, ops)).lower(layers, x).compile()
            for ops in (OURS, native, plain_norms())
        ]
        default, kernels, plain = _figures(programs, (layers, x), by_wall_time=True)
        rows.append(_row("decode", x.shape, default, plain))
        rows.append(_row("decode, native", x.shape, kernels, plain))
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    lines = [["step", "input", "jaxnorm", "plain JAX", "speed-up", "temporary MiB", "plain JAX's"]]
    for row in rows:
        both = ours, plain = row["jaxnorm"], row["plain"]
        lines.append(
            [
                row["step"],
                " × ".join(map(str, row["input"])),
                *(f"{1e3 * each['seconds']:.2f} ms" for each in both),
                f"{plain['seconds'] / ours['seconds']:.2f}",
                *(f"{each['temporary bytes'] / 2**20:.0f}" for each in both),
            ]
        )
    return report.markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    names = [*MODELS, "decode"]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--output", type=Path, help="a JSON file, with every kernel's time")
    arguments = parser.parse_args()
    timing.keep_freed_memory()
    dtype = jnp.dtype(jnp.bfloat16 if timing.on_gpu() else jnp.float32)

    rows = []
    for name in arguments.only:
        if model := MODELS.get(name):
            batch, *rest = model.input_shape
            rows.append(train(name, model, (arguments.batch or batch, *rest), dtype))
        else:
            rows += decode_rows(dtype)
    print(table(rows))
    if arguments.output:
        arguments.output.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
