"""Made-up graphs with the shapes of models: stacks, residual blocks, branches, towers and long skips."""

import math
import random

from autostage.api.documents.graph import Graph, Op, Parameter

_MOST_OPS = 500


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


class _Builder:
    """Appends random ops and their parameters to a graph."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self.ops = [Op(name="batch", kind="input", output_bytes=(0, 10**5), cut_after=True)]
        self.parameters: list[Parameter] = []
        self._flops, self._bytes = log_uniform(rng, 1e9, 1e11), log_uniform(rng, 3e5, 5e7)
        self._weight_bytes = log_uniform(rng, 1e5, 1e8)
        self._unevenness, self._light_ops = rng.uniform(0.1, 1.3), rng.randrange(3)

    def op(self, inputs: list[int], flops: float, size: float, weight_bytes: float = 0) -> int:
        if weight_bytes:
            elements = int(weight_bytes / 4) + 1
            self.parameters.append(
                Parameter(name=f"p{len(self.ops)}", elements=elements, size_bytes=4 * elements)
            )
        self.ops.append(
            Op(
                name=f"op{len(self.ops)}",
                kind="linear" if weight_bytes else "pointwise",
                inputs=inputs,
                parameters=[len(self.parameters) - 1] if weight_bytes else [],
                flops=(0, int(flops)),
                backward_flops=(0, int(2 * flops)),
                bytes_moved=(int(weight_bytes), int(2 * size)),
                backward_bytes_moved=(int(2 * weight_bytes), int(3 * size)),
                output_bytes=(0, int(size)),
                saved_bytes=(0, int(size)),
                needs_grad=True,
                cut_after=True,
            )
        )
        return len(self.ops) - 1

    def layers(self, rng: random.Random, source: int, count: int, width: float = 1.0) -> int:
        for _ in range(count):
            size, heft = (
                self._bytes * width * rng.lognormvariate(0, 0.5),
                rng.lognormvariate(0, self._unevenness),
            )
            source = self.op([source], self._flops * width * heft, size, self._weight_bytes * width * heft)
            for _ in range(self._light_ops):
                source = self.op([source], 0, size)
        return source

    def join(self, sources: list[int]) -> int:
        return self.op(sorted(set(sources)), 0, self._bytes)

    def block(self, rng: random.Random, style: str, earlier: list[int]) -> int:
        """`earlier` are the outputs of the blocks so far."""
        last = earlier[-1]
        if style == "stack":
            return self.layers(rng, last, rng.randint(1, 2))
        if style == "residual":
            return self.join([last, self.layers(rng, last, rng.randint(1, 3))])
        if style == "dense":
            return self.layers(rng, self.join(earlier[-rng.randint(2, 5) :]), 1)
        reach = earlier[-2:] if style == "cell" else [last]
        branches = rng.randint(2, 6)
        return self.join(
            [self.layers(rng, rng.choice(reach), rng.randint(1, 3), 1 / branches) for _ in range(branches)]
        )

    def trunk(self, source: int, phases: int, blocks: int) -> list[int]:
        """Returns the end of each phase. Within one, the blocks are often all alike."""
        rng, earlier, ends = self._rng, [source], []
        style = rng.choice(["stack", "residual", "residual", "dense", "branches", "branches", "cell"])
        shrinking, repeats = rng.choice([1, 1, 0.5, 0.4]), rng.random() < 0.6
        for _ in range(phases):
            seed = rng.random()
            for _ in range(rng.randint(1, blocks)):
                if len(self.ops) < _MOST_OPS:
                    earlier.append(self.block(random.Random(seed) if repeats else rng, style, earlier))
            ends.append(earlier[-1])
            self._bytes, self._flops = self._bytes * shrinking, self._flops * rng.lognormvariate(0, 0.4)
        return ends

    def model(self) -> int:
        rng = self._rng
        form = rng.choice(["trunk", "trunk", "trunk", "towers", "hourglass", "decoder"])
        if form == "trunk":
            last = self.trunk(0, rng.randint(2, 5), rng.randint(2, 9))[-1]
        elif form == "towers":
            last = self.join([self.trunk(0, rng.randint(1, 2), 6)[-1] for _ in range(rng.randint(2, 4))])
        else:
            *skips, last = self.trunk(0, rng.randint(3, 5), 3)
            for skip in reversed(skips) if form == "hourglass" else [last] * rng.randint(3, 10):
                self._bytes = self.ops[skip].output_bytes[1]
                last = self.layers(rng, self.join([skip, last]), rng.randint(1, 3))
        head = self.layers(rng, last, rng.randint(1, 2), log_uniform(rng, 0.1, 8))
        return self.op([head, 0], 0, 4)


def generated_graph(rng: random.Random) -> Graph:
    builder = _Builder(rng)
    builder.model()
    return Graph(fingerprint="generated", ops=builder.ops, parameters=builder.parameters)
