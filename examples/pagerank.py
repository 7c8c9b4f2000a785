"""Ranks the pages of a made-up web, in which a few pages get most of the links, by power iteration."""

import argparse
import time

import numpy as np

import accy
from accy import sparse

DAMPING, TOLERANCE = 0.85, 1e-6


def made_up_web(pages, links, device):
    """A matrix with a row for each page, which has a 1 in the column of each page that links to it."""
    rng = np.random.default_rng(0)
    incoming = np.bincount((pages * rng.random(links) ** 4).astype(int), minlength=pages)
    arrays = np.ones(links, np.float32), rng.integers(pages, size=links), np.cumsum([0, *incoming])
    return sparse.CSR(*arrays, (pages, pages)).to_device(device)


@accy.jit
def pagerank(web):
    """The share of a random surfer's time that each page gets, and the steps that it took to settle."""
    pages = web.shape[0]
    outgoing = accy.ones(pages) @ web

    def step(state):
        ranks, _, steps = state
        followed = DAMPING * (web @ (ranks / accy.maximum(outgoing, 1)))
        new = followed + (1 - followed.sum()) / pages  # Whoever follows no link jumps anywhere.
        return new, abs(new - ranks).sum(), steps + 1

    start = accy.full(pages, 1 / pages), 1.0, 0
    ranks, _, steps = accy.while_loop(lambda state: (state[1] > TOLERANCE) & (state[2] < 200), step, start)
    return ranks, steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=1_000_000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    web = made_up_web(options.pages, 10 * options.pages, options.device)
    for call in ("first call, which compiles", "second call"):
        start = time.perf_counter()
        ranks, steps = accy.block_until_ready(pagerank(web))
        print(f"{call}: {steps} steps over {web.data.size:,} links in {time.perf_counter() - start:.3f} s")
    for rank, page in zip(*accy.top_k(ranks, 5), strict=True):
        print(f"page {page}: {rank:.5f}")


if __name__ == "__main__":
    main()
