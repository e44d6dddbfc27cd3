import gc
import os

import pytest

from qcompiler.compiling.collector import no_collections


def collects_in_a_child():
    if not (child := os.fork()):
        os._exit(gc.isenabled())
    return bool(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="nothing forks here")
@pytest.mark.parametrize("is_on", [True, False])
def test_a_child_forked_during_a_compile_collects_if_the_program_does(is_on):
    (gc.enable if is_on else gc.disable)()
    try:
        with no_collections():
            with no_collections():
                assert collects_in_a_child() == is_on
            assert not gc.isenabled()
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
