"""Operators known to run on each card, by the evidence for it in MindSpore 2.10. Add one only with such evidence."""


def _names(text):
    return set(text.split())


# In the GPU plugin's kernel registry, as read from the loaded plugin.
GPU_KERNELS = _names("""
    Abs Adam Add AddExt AddN AllGather AllReduce Assign BatchMatMul BatchMatMulExt BiasAdd BiasAddGrad BroadcastTo
    Cast Concat Div Dropout DropoutGrad Equal Exp ExpandDims FillV2 FloorDiv FloorMod Gather GatherD GatherDGradV2
    GatherNd Greater GreaterEqual Identity IsFinite LayerNorm LayerNormGrad Less LessEqual Log LogSoftmax
    LogSoftmaxGrad LogicalAnd LogicalNot LogicalOr MaskedFill MatMul Maximum Minimum Mod Mul Neg NotEqual OneHot
    OnesLike Pad PadV3 Pow ReLU RealDiv Reciprocal ReduceAll ReduceMax ReduceMean ReduceMin ReduceSum ReluGrad
    Reshape ReverseV2 Rsqrt ScatterNd Select Slice SliceGrad Softmax Split Sqrt Square Squeeze
    StridedSlice StridedSliceGrad Sub SubExt TensorMove TensorScatterUpdate Tile Transpose UnsortedSegmentSum
    ZerosLike
""")
# MindSpore rewrites these into basic operators where a device has no kernel for them.
EXPANDED = _names("""
    AddScalar ClampScalar Divs GreaterEqualScalar LessScalar MatMulExt Muls OnesLikeExt PowTensorScalar
    RemainderTensorScalar SoftmaxBackward SplitTensor SplitWithSize SubScalar SumExt TransposeView ZerosLikeExt
""")
# "Supported Platforms" in the docstring names the device.
GPU_DOCUMENTED = _names("""
    ScatterUpdate Stack StopGradient Unstack
""")
ASCEND_DOCUMENTED = _names("""
    Abs Adam Add AddExt AddN AllGather AllReduce Assign BatchMatMul BatchMatMulExt BiasAdd BroadcastTo
    BroadcastToView Cast ClampScalar Concat Div Dropout Equal Exp ExpandDims ExpandDimsView FillV2 FloorDiv FloorMod
    Gather GatherD GatherNd Greater GreaterEqual Identity IsFinite LayerNorm Less LessEqual Log LogSoftmax LogSumExp
    LogicalAnd LogicalNot LogicalOr MaskedFill MatMul Maximum Minimum Mod Mul NPUClearFloatStatusV2
    NPUGetFloatStatusV2 Neg NotEqual OneHot OnesLike OnesLikeExt Pad PadV3 Pow PowTensorScalar ReLU RealDiv
    Reciprocal ReduceAll ReduceMax ReduceMean ReduceMin ReduceSum Reshape ReverseV2 Rsqrt ScatterNd ScatterUpdate
    Select SelectExtView Slice SliceExt SliceExtView Softmax Split Sqrt Square Squeeze Stack StopGradient
    StridedSlice Sub SubExt SumExt TensorScatterUpdate Tile Transpose TransposeView UnsortedSegmentSum Unstack
    ZerosLike ZerosLikeExt
""")
# The Ascend plugin has a kernel class or a CANN adapter of this name.
ASCEND_KERNELS = _names("""
    AddScalar AllFinite BiasAddGrad Divs GatherDGradV2 GreaterEqualScalar LayerNormGrad LessScalar LogSoftmaxGrad
    Muls ReluGrad RemainderTensorScalar SoftmaxBackward SplitTensor SplitWithSize StridedSliceGrad SubScalar
    SliceGrad TensorMove
""")
# The Ascend backend has a pass that rewrites these.
ASCEND_REWRITTEN = _names("""
    DropoutGrad
""")

KNOWN = {
    "GPU": GPU_KERNELS | EXPANDED | GPU_DOCUMENTED,
    "Ascend": ASCEND_DOCUMENTED | ASCEND_KERNELS | ASCEND_REWRITTEN,
}
