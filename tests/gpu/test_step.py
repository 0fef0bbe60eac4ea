from espalier.search.gpu.counts import Counts
from espalier.search.gpu.device import device_named
from espalier.search.gpu.kernel import FusedKernel
from espalier.search.tensor import TensorKernel
from tests.search.behaviour import Behaviour


class TestFusedKernel(Behaviour):
    examples = 10

    def kernel(self, trie):
        return FusedKernel(TensorKernel(trie), device_named("cpu"), None, Counts())
