"""The real GPU worker on a pretend card, with CPU stand-ins for the toy kernel's two cubins."""

import torch

from fa4opt.build.device_code import Signature
from fa4opt.core.remote import serve
from fa4opt.worker import server
from fa4opt.workloads.families import find_family
from tests.pretend import pretend_card


def clear(grid, sums, squares, rows):
    sums.zero_()
    squares.zero_()


def add_up(grid, matrix, sums, squares, columns):
    shuffled = matrix[:, torch.randperm(columns)]  # as atomics arrive in any order
    sums += shuffled.sum(1)
    squares += shuffled.square().sum(1)


def main():
    card, _ = pretend_card()

    def load_function(library, cubin):
        stand_in = {"clear": clear, "add_up": add_up}[Signature.read(library).symbol]

        def launch(grid, *arguments):
            card.spend(0.01 if stand_in is clear else 0.04 / grid[1])
            if card.capturing is None:
                stand_in(grid, *arguments)

        return launch

    server.load_function = load_function
    family = find_family("moments")
    peer = family.own_peers["torch"]

    def timed_peer(workload, matrix):
        run, version = peer(workload, matrix)
        sums = run()
        return lambda: card.spend(0.03) or sums, version

    family.own_peers["torch"] = timed_peer
    case = type(family.parse("moments:1x1").target_case())
    on_device = case.problem
    case.problem = lambda self, seed, _: on_device(self, seed, "cpu")
    serve(server.Worker())


if __name__ == "__main__":
    main()
