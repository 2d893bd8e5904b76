"""The emulator's checks notice each kind of fault, and pass its mended twin."""

import re
import struct
from unittest.mock import patch

import pytest
import torch

from tests.emulator import EMULATED_CARD

if EMULATED_CARD:
    from tests.emulator import card, planted, sweep
    from tests.emulator.kernel import Kernel
    from tests.emulator.native import Shape

pytestmark = [pytest.mark.short, pytest.mark.skipif(not EMULATED_CARD, reason="needs the emulated card")]

# %own and %other are addresses in shared memory, of this thread's word and of thread `tid ^ PARTNER`'s.
TEMPLATE = """
.visible .entry probe(.param .u64 buffer)
{
  .reg .b32 %tid, %value, %own, %other, %sum<4>; .reg .b64 %start, %mine; .reg .pred %low;
  ld.param.u64 %start, [buffer];
  mov.u32 %tid, %tid.x;
  setp.lt.u32 %low, %tid, 16;
  mad.wide.u32 %mine, %tid, 4, %start;
  shl.b32 %own, %tid, 2;
  xor.b32 %other, %tid, PARTNER;
  shl.b32 %other, %other, 2;
  BODY
  ret;
}
"""
WRITE, READ = "st.shared.b32 [%own], %tid;", "ld.shared.b32 %value, [%other];"
BARRIER, WARP_BARRIER = "bar.sync 0;", "bar.warp.sync -1;"
COPY, WAIT = "cp.async.ca.shared.global [%own], [%mine], 4; cp.async.commit_group;", "cp.async.wait_group 0;"
FENCE, PRODUCT_WAIT = "fence.proxy.async.shared::cta;", "wgmma.wait_group.sync.aligned 0;"
# B is the first 256 bytes of shared memory.
PRODUCT = """wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%sum0, %sum1, %sum2, %sum3},
  {%tid, %tid, %tid, %tid}, 0x80000, 0, 1, 1, 0; wgmma.commit_group.sync.aligned;"""
READY = WRITE + FENCE + BARRIER
USE = "add.f32 %value, %sum0, %sum0;"
OTHER_WARP, OTHER_LANE = 32, 1


def fault_of(body, partner=OTHER_WARP, blocks=1, backwards=False):
    kernel = Kernel(TEMPLATE.replace("BODY", body).replace("PARTNER", str(partner)), "probe")
    buffer = torch.zeros(128, dtype=torch.int32, device="cuda")
    fault = kernel.run(struct.pack("Q", buffer.data_ptr()), Shape((blocks, 1, 1), 128, 512), backwards).fault
    return fault and fault.decode()


# Each faulty body has a gap, which its mend fills.
RACES = {
    "read after write": (WRITE + "GAP" + READ, BARRIER, "race|unwritten"),
    "write after read": (READY + READ + "GAP" + WRITE, BARRIER, "race"),  # It even writes the same value.
    "two writers": (WRITE + "GAP st.shared.b32 [%other], 7;", BARRIER, "two writers"),
    "one byte of a word": (WRITE + "GAP st.shared.b8 [%other+3], 7;", BARRIER, "two writers"),
    "a warp's barrier is too little": (READY + WRITE + WARP_BARRIER + "GAP" + READ, BARRIER, "race"),
    "unwritten shared memory": ("GAP" + READ, READY, "unwritten"),
    "copy in flight": (COPY + "GAP" + BARRIER + READ, WAIT, "in flight"),
    "another warp's copy": (COPY + WAIT + "GAP" + READ, BARRIER, "race|unwritten"),
    "no fence": (WRITE + "GAP" + BARRIER + PRODUCT, FENCE, "no proxy fence"),
    "a fence before the store": (FENCE + WRITE + BARRIER + "GAP" + PRODUCT, FENCE, "no proxy fence"),
    "a product still reads": (READY + PRODUCT + "GAP" + BARRIER + COPY, PRODUCT_WAIT, "still reads"),
    "another warp's product": (READY + PRODUCT + PRODUCT_WAIT + "GAP" + WRITE, BARRIER, "race"),
    "unfinished result": (READY + PRODUCT + "GAP" + USE, PRODUCT_WAIT, "before the wait"),
    "moved result": (READY + PRODUCT + "mov.b32 %sum0, %sum1; GAP" + USE, PRODUCT_WAIT, "before the wait"),
    "in global memory": ("ld.global.b32 %value, [%start]; GAP st.global.b32 [%mine], 0;", BARRIER, "race"),
}


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("case", RACES)
def test_a_race_is_flagged_whichever_warp_runs_first(case, backwards):
    body, mend, message = RACES[case]
    assert re.search(message, fault_of(body.replace("GAP", ""), backwards=backwards) or "")
    assert fault_of(body.replace("GAP", mend), backwards=backwards) is None


def test_the_lanes_of_one_warp_race_too():
    assert fault_of(WRITE + READ, OTHER_LANE) == "race: a read after a write"
    assert fault_of(WRITE + WARP_BARRIER + READ, OTHER_LANE) is None
    assert fault_of(WRITE + READ, partner=0) is None


def test_threads_may_store_one_value_together_and_blocks_may_not():
    assert fault_of("st.global.b32 [%start], 5;") is None
    assert fault_of("st.global.b32 [%start], %tid;") == "race: two writers"
    assert fault_of("st.global.b32 [%start], 5;" + BARRIER, blocks=2) == "race: two writers"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %value, [%mine+4];", "an access out of bounds"),
        ("st.global.b32 [%mine+-4], 0;", "an access out of bounds"),
        ("st.shared.b32 [%own+4], 0;", "an access out of bounds"),
        ("ld.global.b32 %value, [%start+2];", "a misaligned access"),
        ("@%low bar.sync 0;", "a guard splits an instruction for the whole warp"),
        ("@%low bra end; bar.sync 0; end:", "an instruction for the whole warp lacks some lanes"),
        ("setp.lt.u32 %low, %tid, 32; @%low ret; bar.sync 0;", "the warps do not meet at one barrier"),
    ],
)
def test_a_stray_access_or_a_split_barrier(body, message):
    assert fault_of(body) == message


@pytest.mark.parametrize("statement", ["sin.approx.f32 %value, %tid;", "add.rz.f32 %value, %tid, %tid;"])
def test_what_is_not_emulated_is_refused(statement):
    with pytest.raises(NotImplementedError, match=statement.split()[0]):
        fault_of(statement)


def test_no_input_of_an_instruction_is_ignored():
    assert "number of inputs" in fault_of("add.f32 %value, %tid, %tid, %tid;")
    trap_unless_three = "setp.neu.f32 %low, %value, 0f40400000; @%low trap;"
    assert fault_of(f"max.f32 %value, 0f3F800000, 0f40000000, 0f40400000; {trap_unless_three}") is None
    assert fault_of(f"max.f32 %value, 0f3F800000, 0f40000000; {trap_unless_three}")


def test_a_new_tensor_holds_nan():
    torch.ones(99, device="cuda")
    assert torch.empty(99, device="cuda").isnan().all()


def test_a_graph_runs_only_when_replayed_and_may_not_outlive_its_inputs():
    graph, counter, step = torch.cuda.CUDAGraph(), torch.zeros(3, device="cuda"), torch.ones(3, device="cuda")
    with torch.cuda.graph(graph):
        counter += 2 * step
    assert counter.tolist() == [0, 0, 0]
    graph.replay()
    assert counter.tolist() == [2, 2, 2]
    del step
    with pytest.raises(RuntimeError, match="freed after the capture"):
        graph.replay()
    card.faults.clear()


def test_a_capture_refuses_a_wait():
    value = torch.ones(3, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capture"):
        value.nonzero()


@pytest.mark.parametrize("kind", ["wait for copies", "store's mask", "store"])
def test_each_such_fault_in_attentions_forward_kernel_is_flagged(kind):
    trial, damage = planted.TRIALS["attention_forward_kernel"], planted.DAMAGES[kind]
    kernel = planted.kernel_of("attention_forward_kernel", trial)
    places = planted.places(kernel, damage)
    assert places
    for place in places:
        with planted.damaged(kernel, [place]):
            assert planted.flag_of(trial), place


@pytest.mark.skipif(EMULATED_CARD != "sm_90", reason="only its products need a proxy fence")
def test_attentions_forward_kernel_without_any_fence_is_flagged():
    """Newer Tritons put two fences after one store, so that either alone can go."""
    trial, fence = planted.TRIALS["attention_forward_kernel"], planted.DAMAGES["proxy fence"]
    kernel = planted.kernel_of("attention_forward_kernel", trial)
    with planted.damaged(kernel, planted.places(kernel, fence)):
        assert "no proxy fence" in planted.flag_of(trial)


def test_the_sweep_has_a_case_for_every_entry():
    table = sweep.launch.table("sm_90")
    assert set().union(*(sweep.entries_of(case, table) for case in sweep.CASES)) == set(table)


def test_the_sweep_finds_a_fault_and_an_entry_that_was_never_launched():
    case = next(case for case in sweep.CASES if case.proof == "gather_rows")
    table = sweep.launch.table("sm_90")
    assert sweep.finding(case, table) is None
    assert sweep.finding(case._replace(entries="rotary"), table) == "it never launched rotary"
    without_stores = {
        address: Kernel(re.sub(planted.DAMAGES["store"], "", kernel.text), kernel.name)
        for address, kernel in card.kernels.items()
        if kernel.name == "gather_rows_kernel"
    }
    with patch.dict(card.kernels, without_stores):
        assert "output uses inf of its tolerance" in sweep.finding(case, table)
