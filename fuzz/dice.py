"""Decisions, read from the fuzzer's bytes."""

import random


class Dice:
    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, bound):
        """Zero, once the bytes have run out."""
        value = next(self._bytes, 0)
        return (value if bound <= 256 else value * 256 + next(self._bytes, 0)) % bound

    def pick(self, *options):
        return options[self.below(len(options))]

    def chunker(self):
        """A function that cuts a sequence into pieces of uneven size."""
        rng, longest = random.Random(self.below(256)), self.pick(5, 1, 40, 400)

        def chunks(whole):
            start = 0
            while start < len(whole):
                yield whole[start : (start := start + rng.randint(1, longest))]

        return chunks

    def rest(self):
        return bytes(self._bytes)

    def text(self):
        return self.rest().decode(errors="ignore")
