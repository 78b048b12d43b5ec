"""What `nn.DataParallel` does to a module, as far as that can be done without a GPU."""

import threading

import pytest
import torch

from torch_threadsafe._check.harness import Worker

from .support import cured_by, each_cured_by


def replicate(module):
    """As `torch.nn.parallel.replicate`, with doubled weights in place of copies on another GPU."""
    copies = {each: each._replicate_for_data_parallel() for each in module.modules()}
    for each, copy in copies.items():
        for name, child in each._modules.items():
            setattr(copy, name, copies[child])
        for name, weight in each._parameters.items():
            setattr(copy, name, 2 * weight)
    return copies[module]


@each_cured_by(["data_parallel.compiled_in_place", "data_parallel.compiled_wrapper"], ".")
def test_a_replica_of_a_compiled_module_is_compiled_and_uses_its_own_weights(step):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(x).tanh()

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(threading.get_ident()), graph(*args))[1]

    model, x, graphs, runs = Model(), torch.ones(4), [], []
    want = (2 * model.layer(x)).tanh()
    compiled = (
        torch.compile(model, backend=backend)
        if "wrapper" in step
        else model.compile(backend=backend) or model
    )
    for _ in range(3):
        torch.testing.assert_close(Worker(lambda: replicate(compiled)(x)).result(), want)
    assert (len(graphs), len(runs), len(list(model.parameters()))) == (1, 3, 2)


@cured_by("compile_once.limit_for_each_device", "ran eagerly")
def test_each_device_has_the_whole_recompile_limit():
    def backend(graph, inputs):
        graphs.append((inputs[0].device.type, len(inputs[0])))
        return graph

    def serve(device):
        for length in (2, 3, 4):
            compiled([torch.ones(length, device=device)])

    graphs, torch._dynamo.config.recompile_limit = [], 3
    compiled = torch.compile(lambda batch: batch[0] + 1, backend=backend, dynamic=False)
    Worker(lambda: serve("cpu")).result()
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        pytest.raises(RuntimeError, match="Recompiling"),
    ):
        serve("meta")
    Worker(lambda: serve("meta")).result()
    assert graphs == [(device, n) for device in ("cpu", "meta") for n in (2, 3, 4)], "a copy ran eagerly"
    compiled([torch.ones(5)])
    assert len(graphs) == 6
