from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OpMetricsDb(_message.Message):
    __slots__ = ("total_host_infeed_enq_duration_ps", "total_host_infeed_enq_start_timestamp_ps_diff", "metrics_db", "total_time_ps", "total_op_time_ps", "precision_stats", "idle_time_ps", "busy_time_ps", "normalized_total_op_time_ps", "busy_time_high_confidence_ps", "idle_time_high_confidence_ps")
    TOTAL_HOST_INFEED_ENQ_DURATION_PS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_HOST_INFEED_ENQ_START_TIMESTAMP_PS_DIFF_FIELD_NUMBER: _ClassVar[int]
    METRICS_DB_FIELD_NUMBER: _ClassVar[int]
    TOTAL_TIME_PS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_OP_TIME_PS_FIELD_NUMBER: _ClassVar[int]
    PRECISION_STATS_FIELD_NUMBER: _ClassVar[int]
    IDLE_TIME_PS_FIELD_NUMBER: _ClassVar[int]
    BUSY_TIME_PS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZED_TOTAL_OP_TIME_PS_FIELD_NUMBER: _ClassVar[int]
    BUSY_TIME_HIGH_CONFIDENCE_PS_FIELD_NUMBER: _ClassVar[int]
    IDLE_TIME_HIGH_CONFIDENCE_PS_FIELD_NUMBER: _ClassVar[int]
    total_host_infeed_enq_duration_ps: int
    total_host_infeed_enq_start_timestamp_ps_diff: int
    metrics_db: _containers.RepeatedCompositeFieldContainer[OpMetrics]
    total_time_ps: int
    total_op_time_ps: int
    precision_stats: PrecisionStats
    idle_time_ps: int
    busy_time_ps: int
    normalized_total_op_time_ps: int
    busy_time_high_confidence_ps: int
    idle_time_high_confidence_ps: int
    def __init__(self, total_host_infeed_enq_duration_ps: _Optional[int] = ..., total_host_infeed_enq_start_timestamp_ps_diff: _Optional[int] = ..., metrics_db: _Optional[_Iterable[_Union[OpMetrics, _Mapping]]] = ..., total_time_ps: _Optional[int] = ..., total_op_time_ps: _Optional[int] = ..., precision_stats: _Optional[_Union[PrecisionStats, _Mapping]] = ..., idle_time_ps: _Optional[int] = ..., busy_time_ps: _Optional[int] = ..., normalized_total_op_time_ps: _Optional[int] = ..., busy_time_high_confidence_ps: _Optional[int] = ..., idle_time_high_confidence_ps: _Optional[int] = ...) -> None: ...

class OpMetrics(_message.Message):
    __slots__ = ("name", "category", "hlo_module_id", "core_type", "long_name", "provenance", "deduplicated_name", "source_info", "is_eager", "occurrences", "num_cores", "time_ps", "self_time_ps", "min_time_ps", "normalized_time_ps", "dma_stall_ps", "flops", "flops_v2", "model_flops", "model_flops_v2", "bytes_accessed", "memory_accessed_breakdown", "vdd_energy_j", "children", "layout", "computation_primitive_size", "autotuned", "fingerprint", "stable_op_id", "estimated_flops", "estimated_bytes_accessed")
    class TpuCoreType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[OpMetrics.TpuCoreType]
        TENSOR_CORE: _ClassVar[OpMetrics.TpuCoreType]
        SPARSE_CORE: _ClassVar[OpMetrics.TpuCoreType]
    UNKNOWN: OpMetrics.TpuCoreType
    TENSOR_CORE: OpMetrics.TpuCoreType
    SPARSE_CORE: OpMetrics.TpuCoreType
    class MemoryAccessed(_message.Message):
        __slots__ = ("operation_type", "memory_space", "bytes_accessed")
        class OperationType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            UNKNOWN: _ClassVar[OpMetrics.MemoryAccessed.OperationType]
            READ: _ClassVar[OpMetrics.MemoryAccessed.OperationType]
            WRITE: _ClassVar[OpMetrics.MemoryAccessed.OperationType]
        UNKNOWN: OpMetrics.MemoryAccessed.OperationType
        READ: OpMetrics.MemoryAccessed.OperationType
        WRITE: OpMetrics.MemoryAccessed.OperationType
        OPERATION_TYPE_FIELD_NUMBER: _ClassVar[int]
        MEMORY_SPACE_FIELD_NUMBER: _ClassVar[int]
        BYTES_ACCESSED_FIELD_NUMBER: _ClassVar[int]
        operation_type: OpMetrics.MemoryAccessed.OperationType
        memory_space: int
        bytes_accessed: int
        def __init__(self, operation_type: _Optional[_Union[OpMetrics.MemoryAccessed.OperationType, str]] = ..., memory_space: _Optional[int] = ..., bytes_accessed: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    CATEGORY_FIELD_NUMBER: _ClassVar[int]
    HLO_MODULE_ID_FIELD_NUMBER: _ClassVar[int]
    CORE_TYPE_FIELD_NUMBER: _ClassVar[int]
    LONG_NAME_FIELD_NUMBER: _ClassVar[int]
    PROVENANCE_FIELD_NUMBER: _ClassVar[int]
    DEDUPLICATED_NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_INFO_FIELD_NUMBER: _ClassVar[int]
    IS_EAGER_FIELD_NUMBER: _ClassVar[int]
    OCCURRENCES_FIELD_NUMBER: _ClassVar[int]
    NUM_CORES_FIELD_NUMBER: _ClassVar[int]
    TIME_PS_FIELD_NUMBER: _ClassVar[int]
    SELF_TIME_PS_FIELD_NUMBER: _ClassVar[int]
    MIN_TIME_PS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZED_TIME_PS_FIELD_NUMBER: _ClassVar[int]
    DMA_STALL_PS_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    FLOPS_V2_FIELD_NUMBER: _ClassVar[int]
    MODEL_FLOPS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FLOPS_V2_FIELD_NUMBER: _ClassVar[int]
    BYTES_ACCESSED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_ACCESSED_BREAKDOWN_FIELD_NUMBER: _ClassVar[int]
    VDD_ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    COMPUTATION_PRIMITIVE_SIZE_FIELD_NUMBER: _ClassVar[int]
    AUTOTUNED_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    STABLE_OP_ID_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_FLOPS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_BYTES_ACCESSED_FIELD_NUMBER: _ClassVar[int]
    name: str
    category: str
    hlo_module_id: int
    core_type: OpMetrics.TpuCoreType
    long_name: str
    provenance: str
    deduplicated_name: str
    source_info: SourceInfo
    is_eager: bool
    occurrences: int
    num_cores: int
    time_ps: int
    self_time_ps: int
    min_time_ps: int
    normalized_time_ps: int
    dma_stall_ps: int
    flops: int
    flops_v2: float
    model_flops: int
    model_flops_v2: float
    bytes_accessed: int
    memory_accessed_breakdown: _containers.RepeatedCompositeFieldContainer[OpMetrics.MemoryAccessed]
    vdd_energy_j: float
    children: OpMetricsDb
    layout: LayoutAnalysis
    computation_primitive_size: int
    autotuned: bool
    fingerprint: int
    stable_op_id: int
    estimated_flops: float
    estimated_bytes_accessed: float
    def __init__(self, name: _Optional[str] = ..., category: _Optional[str] = ..., hlo_module_id: _Optional[int] = ..., core_type: _Optional[_Union[OpMetrics.TpuCoreType, str]] = ..., long_name: _Optional[str] = ..., provenance: _Optional[str] = ..., deduplicated_name: _Optional[str] = ..., source_info: _Optional[_Union[SourceInfo, _Mapping]] = ..., is_eager: bool = ..., occurrences: _Optional[int] = ..., num_cores: _Optional[int] = ..., time_ps: _Optional[int] = ..., self_time_ps: _Optional[int] = ..., min_time_ps: _Optional[int] = ..., normalized_time_ps: _Optional[int] = ..., dma_stall_ps: _Optional[int] = ..., flops: _Optional[int] = ..., flops_v2: _Optional[float] = ..., model_flops: _Optional[int] = ..., model_flops_v2: _Optional[float] = ..., bytes_accessed: _Optional[int] = ..., memory_accessed_breakdown: _Optional[_Iterable[_Union[OpMetrics.MemoryAccessed, _Mapping]]] = ..., vdd_energy_j: _Optional[float] = ..., children: _Optional[_Union[OpMetricsDb, _Mapping]] = ..., layout: _Optional[_Union[LayoutAnalysis, _Mapping]] = ..., computation_primitive_size: _Optional[int] = ..., autotuned: bool = ..., fingerprint: _Optional[int] = ..., stable_op_id: _Optional[int] = ..., estimated_flops: _Optional[float] = ..., estimated_bytes_accessed: _Optional[float] = ...) -> None: ...

class SourceInfo(_message.Message):
    __slots__ = ("file_name", "line_number", "stack_frame")
    FILE_NAME_FIELD_NUMBER: _ClassVar[int]
    LINE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    STACK_FRAME_FIELD_NUMBER: _ClassVar[int]
    file_name: str
    line_number: int
    stack_frame: str
    def __init__(self, file_name: _Optional[str] = ..., line_number: _Optional[int] = ..., stack_frame: _Optional[str] = ...) -> None: ...

class PrecisionStats(_message.Message):
    __slots__ = ("compute_16bit_ps", "compute_32bit_ps")
    COMPUTE_16BIT_PS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_32BIT_PS_FIELD_NUMBER: _ClassVar[int]
    compute_16bit_ps: int
    compute_32bit_ps: int
    def __init__(self, compute_16bit_ps: _Optional[int] = ..., compute_32bit_ps: _Optional[int] = ...) -> None: ...

class LayoutAnalysis(_message.Message):
    __slots__ = ("dimensions",)
    class Dimension(_message.Message):
        __slots__ = ("size", "alignment", "semantics")
        SIZE_FIELD_NUMBER: _ClassVar[int]
        ALIGNMENT_FIELD_NUMBER: _ClassVar[int]
        SEMANTICS_FIELD_NUMBER: _ClassVar[int]
        size: int
        alignment: int
        semantics: int
        def __init__(self, size: _Optional[int] = ..., alignment: _Optional[int] = ..., semantics: _Optional[int] = ...) -> None: ...
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    dimensions: _containers.RepeatedCompositeFieldContainer[LayoutAnalysis.Dimension]
    def __init__(self, dimensions: _Optional[_Iterable[_Union[LayoutAnalysis.Dimension, _Mapping]]] = ...) -> None: ...

class MemoryAccessBreakdown(_message.Message):
    __slots__ = ("memory_accessed",)
    MEMORY_ACCESSED_FIELD_NUMBER: _ClassVar[int]
    memory_accessed: _containers.RepeatedCompositeFieldContainer[OpMetrics.MemoryAccessed]
    def __init__(self, memory_accessed: _Optional[_Iterable[_Union[OpMetrics.MemoryAccessed, _Mapping]]] = ...) -> None: ...
