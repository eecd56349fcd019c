"""The time loop of the examples' solvers, whose even and odd steps differ."""

import gpupool


class Stepper:
    """Takes steps one by one."""

    done = 0

    def step(self, parity: int) -> None:
        raise NotImplementedError

    def advance(self, steps: int) -> None:
        for done in range(self.done, self.done + steps):
            self.step(done % 2)
        self.done += steps


class Replayer(Stepper):
    """Takes steps two at a time, by one launch of a graph that spans all GPUs."""

    def capture(self, streams: tuple[gpupool.Stream, ...]) -> None:
        with gpupool.capture(*streams) as self.graph:
            self.step(0)
            self.step(1)

    def advance(self, steps: int) -> None:
        # The graph starts with an even step, so one before it and one after it may have to be taken alone.
        first = min(self.done % 2, steps)
        pairs, last = divmod(steps - first, 2)
        super().advance(first)
        self.graph(times=pairs)
        self.done += 2 * pairs
        super().advance(last)
