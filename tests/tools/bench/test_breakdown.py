"""Kernels are put into the right kinds, and every moment of a step is counted once."""

import dataclasses
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.tools.bench.breakdown import (
    ATTENTION,
    COLLECTIVES,
    IDLE,
    MATMUL,
    REST,
    Span,
    break_down,
    kind_of,
    profile_step,
    read_spans,
)
from megatron_npu.tools.bench.trainers import OurTrainer
from megatron_npu.tools.bench.workloads import WORKLOADS
from tests.launcher import run_on_ranks

# As the profilers of CUDA, Ascend and the CPU name them, with long template arguments cut short.
NAMES = {
    MATMUL: """
        nvjet_tst_128x24_64x11_2x1_v_bz_TNT
        ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_32x3_nn
        sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute_kernel__5x_cublas
        void cutlass::Kernel2<cutlass_80_tensorop_s16816gemm_bf16_128x128_32x4_nt_align8>
        _ZN7cutlass13device_kernelIN2at4cuda6detail25enable_3x_kernel_for_sm9xINS_4gemm6kernel13GemmUniversalI
        void cublasLt::splitKreduce_kernel<32, 16, int, float, __nv_bfloat16>
        triton_tem_fused_mm_0
        aclnnMatmul_MatMulCommon_MatMulV2
        aclnnGroupedMatmulV4_GroupedMatmul_GroupedMatmul
        aclnnGroupedMatmulAdd_GroupedMatmulAdd_GroupedMatmulAdd
        QuantBatchMatmulV3
        aten::mm
        aten::addmm_
        aten::_grouped_mm""",
    ATTENTION: """
        void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4, cutlass::bfloat16_t>>
        void pytorch_flash::flash_bwd_convert_dq_kernel<Flash_bwd_kernel_traits<128, 64, 128, 8>>
        cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7
        void cudnn::fusion::compute_dot_do_o_specialized
        fmha_cutlassB_bf16_aligned_64x64_k128_sm80(AttentionBackwardKernel<cutlass::gemm::GemmShape<64>>::Params)
        aclnnFlashAttentionScore_FlashAttentionScore_FlashAttentionScore
        aclnnFlashAttentionScoreGrad_FlashAttentionScoreGrad_FlashAttentionScoreGrad
        aten::_scaled_dot_product_flash_attention_for_cpu_backward""",
    REST: """
        void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<c10::BFloat16>>
        void at::native::reduce_kernel<128, 4, at::native::ReduceOp<float>>
        void at::native::(anonymous namespace)::multi_tensor_apply_kernel<FusedAdamMathFunctor<float, 4>>
        triton_poi_fused__scaled_dot_product_flash_attention__to_copy_3
        triton_red_fused_add_matmul_mean_pow_1
        Memcpy DtoH (Device -> Pinned)
        aclnnMul_MulAiCore_Mul
        aclnnMatmul_TransposeAiCore_Transpose
        aclnnFlashAttentionScore_CastAiCore_Cast
        AddRmsNorm
        aten::sum
        aten::cummax""",
    COLLECTIVES: """
        ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)
        hcom_alltoallv__503_0_1
        gloo:all_to_all""",
}


@pytest.mark.parametrize("kind", NAMES)
def test_kernels_are_known_by_their_names(kind):
    names = [name.strip() for name in NAMES[kind].strip().splitlines()]
    assert {name: kind_of(name) for name in names} == dict.fromkeys(names, kind)


ORDER = {"flash": ATTENTION, "aten::mm": MATMUL, "aten::add": REST, "aten::mul": REST, "gloo:send": COLLECTIVES}


@given(
    st.lists(st.builds(Span, st.sampled_from(list(ORDER)), st.integers(0, 30), st.integers(1, 9)), min_size=1),
    st.integers(1, 50),
)
def test_each_moment_goes_to_the_first_kind_that_runs(spans, seconds):
    end, expected = max(span.start + span.seconds for span in spans), dict.fromkeys([*ORDER.values(), IDLE], 0)
    for moment in range(end - seconds, end):
        running = {span.name for span in spans if span.start <= moment < span.start + span.seconds}
        expected[next((kind for name, kind in ORDER.items() if name in running), IDLE)] += 1
    found = break_down(spans, seconds)
    assert found.seconds == expected
    assert sum(spent for _, spent, _ in found.largest) == expected[REST]


def test_an_op_inside_another_counts_for_the_outer_one():
    spans = [Span("aten::copy_", 0, 2), Span("aten::to", 0, 3), Span("aten::to", 5, 1), Span("aten::copy_", 7, 1)]
    assert break_down(spans, 8).largest == [("aten::to", 4, 2), ("aten::copy_", 1, 1)]


def test_of_a_gpus_trace_only_the_devices_work_counts(tmp_path):
    kinds = ["kernel", "gpu_memcpy", "gpu_memset", "cuda_runtime", "cpu_op", "gpu_user_annotation"]
    events = [{"ph": "X", "cat": kind, "name": kind, "ts": 2e6, "dur": 5e5} for kind in kinds]
    (tmp_path / "step.1.pt.trace.json").write_text(json.dumps({"traceEvents": [*events, {"ph": "M", "name": "pid"}]}))
    assert list(read_spans(tmp_path, "cuda")) == [(kind, 2, 0.5) for kind in kinds[:3]]


def test_an_npus_table_of_kernels_is_read(tmp_path):
    (folder := tmp_path / "step_1_ascend_pt/ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    (folder / "kernel_details.csv").write_text(
        "Step Id,Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Wait Time(us),Block Num\n"
        "0,0,aclnnMul_MulAiCore_Mul,Mul,AI_VECTOR_CORE,3000000.000\t,250000.0,1.5,48\n"
    )
    assert list(read_spans(tmp_path, "npu")) == [("aclnnMul_MulAiCore_Mul", 3, 0.25)]


def profile_of_our_step(length):
    return profile_step(OurTrainer(dataclasses.replace(WORKLOADS["tiny"], length=length), torch.float32))


@pytest.mark.parametrize("length", [16, 300], ids=["torch's attention", "attention in blocks"])
def test_a_real_step_on_two_ranks_has_every_kind(length):
    for found in run_on_ranks(2, profile_of_our_step, length):
        assert min(found.seconds.values()) > 0, found
