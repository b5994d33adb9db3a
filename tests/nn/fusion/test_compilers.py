"""A fused model compiles, exports and traces as the plain one does."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from bconv import internals
from tests.nn.fusion.support import assert_same, block, fuse, images, taken_over
from tests.nn.user_models import Pair, ResidualPair
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("cpu_kernels")


@pytest.fixture
def graphs():
    """A backend that keeps each graph's code."""

    class Graphs(list):
        def backend(self, graph, inputs):
            self.append(graph.code)
            return graph

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


def network():
    return nn.Sequential(ResidualPair(4, 3), nn.MaxPool2d(3, 2, 1))


def test_equal_blocks_share_one_graph(graphs):
    model = nn.Sequential(*(Pair(4, 3) for _ in range(12)))
    fused, backend = fuse(model), graphs.backend
    for ours, theirs in zip(fused, model, strict=True):
        ours.compile(backend=backend, fullgraph=True)
        assert_close(ours(x := images()), theirs(x))
    assert len(graphs) == 1 and "bconv" in graphs[0]


def test_each_kind_of_model_has_its_own_limit_on_recompiling(graphs):
    backend = graphs.backend
    with internals.recompile_limit(1):
        for model in Pair(4, 3), ResidualPair(4, 3):
            assert_close(torch.compile(fuse(model), backend=backend)(x := images()), model(x))
    assert len(graphs) == 2


def test_whole_graph_with_gradients(graphs):
    model = network()
    assert_same(torch.compile(fuse(model), backend="aot_eager", fullgraph=True), model, images())


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_graph_breaks(graphs):
    def forward(self, x):
        u = self.a(x)
        return u * self.b(x) if u.sum().item() < 1e9 else x

    model = nn.Sequential(block(forward), nn.MaxPool2d(2))
    assert_same(torch.compile(fuse(model), backend=graphs.backend), model, images())
    assert "bconv" in graphs[0]


def test_a_compiled_child_of_an_eager_block(graphs):
    model = block(lambda s, x: s.child(s.a(x) * s.b(x)))
    model.child = Pair(4, 3)
    fused = fuse(model)
    fused.child.compile(backend=graphs.backend, fullgraph=True)
    assert_same(fused, model, images())
    assert len(graphs) == 1


@pytest.mark.parametrize("way", ["shared", "copied"])
@pytest.mark.parametrize("keeps_old", [False, True])
def test_modules_that_took_over_a_fused_ones_attributes(graphs, way, keeps_old):
    model, x = nn.Sequential(Pair(4, 3), nn.Conv2d(4, 4, 3), nn.MaxPool2d(2, 1)), images()
    fused = fuse(model)
    _old = fused if keeps_old else None
    model, fused = (nn.Sequential(*(taken_over(m, way) for m in each)) for each in (model, fused))
    assert_close(torch.compile(fused, backend=graphs.backend)(x), model(x))


@pytest.mark.parametrize("layer", [nn.Conv2d(4, 4, 3), nn.MaxPool2d(2, 1)])
def test_a_graph_does_not_serve_a_module_that_took_over(graphs, layer):
    call = torch.compile(lambda m, x: m.forward(x), backend=graphs.backend, fullgraph=True)
    old, x = fuse(layer), images()
    assert_close(call(old, x), layer(x))
    new = taken_over(old, "copied", type(layer))
    with pytest.raises(RuntimeError, match="took over its __dict__"):
        call(new, x)
    assert_close(call(new, x), layer(x)[..., ::2, ::2])
    assert_close(call(old, x), layer(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model = network()
    batch = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(fuse(model), (images(),), dynamic_shapes=batch, strict=strict)
    assert "bconv" in str(program.graph) and list(program.state_dict) == list(model.state_dict())
    assert_close(program.module()(x := torch.randn(5, 4, 6, 6)), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.jit.trace(model, images()),
        torch.fx.symbolic_trace,
        lambda model: fuse(torch.fx.symbolic_trace(model)),
        lambda model: torch.vmap(model),
    ],
)
def test_tracers(convert):
    model, x = network(), images()
    fused = fuse(model)
    fused(x)
    assert_close(convert(fused)(x), model(x))


def test_a_users_mode_sees_torchs_calls():
    class Names(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **kwargs or {})

    names, fused, x = [], fuse(network()), images()
    with Names():
        fused(x)
    assert names == ["conv2d", "conv2d", "mul", "add", "max_pool2d"]
