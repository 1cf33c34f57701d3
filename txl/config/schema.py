"""Every setting, by concern. `Config` joins the groups, so names are flat everywhere."""

from dataclasses import dataclass, fields

from txl.config.checks import check_combinations
from txl.config.model_checks import ATTN_TYPES
from txl.config.setting import Setting, setting

DATASETS = ("demo", "enwik8", "text8", "ptb", "wt2", "wt103", "lm1b", "text")
OPTIMIZERS = ("adam", "adamw", "lamb", "sgd", "adagrad")
SCHEDULERS = ("cosine", "inv_sqrt", "dev_perf", "constant", "piecewise")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Data"""

    dataset: str = setting("demo", "the corpus; `text` is your own files", choices=DATASETS)
    datadir: str | None = setting(None, "the corpus's file, archive or folder; unset: data/DATASET", free=True)
    data_url: str | None = setting(None, "a remote corpus (s3://, obs://, ...), staged locally", free=True)
    tokenizer: str = setting("byte", "how own text is cut", choices=("byte", "char", "word", "sentencepiece"))
    tokenizer_model: str | None = setting(None, "your sentencepiece .model; unset: train one", free=True)
    vocab_size: int | None = setting(None, "most symbols for `word` and `sentencepiece`", least=2)
    min_freq: int = setting(1, "rarer words become <unk>, for `word`", least=1)
    lower_case: bool = setting(False, "lower-case the text, for `word`")
    encoding: str | None = setting(None, "the text's encoding; unset: UTF-8, or what a BOM says")
    text_key: str = setting("text", "the field that holds the text in JSON Lines")
    held_out: float = setting(0.05, "share of unsplit own text for validation, and again for test", above=0, below=0.5)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Model"""

    n_layer: int = setting(12, "layers", least=1)
    n_head: int = setting(10, "attention heads", least=1)
    d_head: int = setting(50, "width of a head", least=1)
    d_model: int = setting(500, "width of the hidden states", least=2)
    d_embed: int | None = setting(None, "width of the embedding; unset: d_model", least=1)
    d_inner: int = setting(1000, "width of the feed-forward block", least=1)
    dropout: float = setting(0.0, "dropout rate", least=0, below=1)
    dropatt: float = setting(0.0, "dropout rate of attention probabilities", least=0, below=1)
    pre_lnorm: bool = setting(False, "LayerNorm before each block, not after its residual sum")
    attn_type: int = setting(
        0, "positions: 0 the paper's, 1 learned relative, 2 absolute, 3 learned absolute", choices=tuple(ATTN_TYPES)
    )
    adaptive: bool = setting(False, "adaptive embedding and softmax")
    cutoffs: tuple[int, ...] = setting((), "first id of each tail cluster; unset: the paper's, or by counts", least=1)
    div_val: int = setting(1, "each cluster is this many times narrower than the one before", least=1)
    tie_weight: bool = setting(True, "the softmax shares the embedding tables")
    tie_projs: tuple[bool, ...] = setting((), "per cluster, share its projection; unset: the tails' (lm1b: none)")
    init: str = setting("normal", "distribution of initial weights", choices=("normal", "uniform"))
    init_std: float = setting(0.02, "spread of normal weights and of LayerNorm gains", above=0)
    init_range: float = setting(0.1, "bound of uniform weights", above=0)
    proj_init_std: float = setting(0.01, "spread of embedding projections", above=0)


@dataclass(frozen=True, kw_only=True)
class ConventionSettings:
    """Conventions of other implementations, which `txl convert` sets"""

    layer_norm_eps: float = setting(1e-5, "LayerNorm's epsilon", above=0)
    untie_r: bool = setting(False, "each layer has its own r_w_bias and r_r_bias")
    proj_same_dim: bool = setting(True, "with div_val above 1, project even a cluster as wide as d_model")
    zero_memory: bool = setting(False, "memory starts as zeros that are attended to, not empty")
    same_length_extra: int = setting(0, "keys that same_length sees beyond mem_len", choices=(0, 1))


@dataclass(frozen=True, kw_only=True)
class ContextSettings:
    """Segments and memory"""

    batch_size: int = setting(60, "streams in a step, over all cards", least=1)
    tgt_len: int = setting(70, "tokens of each stream in a step", least=1)
    mem_len: int = setting(0, "earlier positions that each layer remembers", least=0)
    ext_len: int = setting(0, "earlier tokens fed again, without loss", least=0)
    same_length: bool = setting(False, "every token attends to exactly mem_len positions")
    clamp_len: int = setting(-1, "longer distances count as this one; -1: no limit", least=-1)
    varlen: bool = setting(False, "draw each training segment's length around tgt_len")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimizer and schedule"""

    optim: str = setting("adam", "the optimizer", choices=OPTIMIZERS)
    lr: float = setting(0.00025, "peak learning rate", above=0)
    mom: float = setting(0.0, "momentum, for sgd", least=0, below=1)
    weight_decay: float = setting(0.0, "decay of weights, but not of biases and norms", least=0)
    clip: float = setting(0.25, "gradient clipping threshold; 0: none", least=0)
    clip_by: str = setting("norm", "clip the global norm, or each value", choices=("norm", "value"))
    scheduler: str = setting("cosine", "the learning-rate schedule", choices=SCHEDULERS)
    max_step: int = setting(100000, "steps in the run; a larger value extends a run", least=1)
    warmup_step: int = setting(0, "steps of linear warm-up", least=0)
    warmup_ratio: float = setting(0.0, "share of lr at which warm-up starts", least=0, most=1)
    eta_min: float = setting(0.0, "final rate, for cosine", least=0)
    decay_rate: float = setting(0.5, "factor of each decay, for dev_perf and piecewise", above=0, below=1)
    decay_steps: tuple[int, ...] = setting((), "steps at which the rate decays, for piecewise", least=1)
    patience: int = setting(0, "validations without gain that are tolerated, for dev_perf", least=0)
    lr_min: float = setting(0.0, "lowest rate, for dev_perf and piecewise", least=0)
    sample_softmax: int = setting(-1, "negative samples in the training softmax; -1: the full softmax", least=-1)
    seed: int = setting(1111, "seed of weights, dropout and shuffling", least=0, below=2**31)


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    """Validation, and the defaults of `txl eval`"""

    eval_interval: int = setting(4000, "steps between validations", least=1)
    eval_tgt_len: int = setting(50, "segment length of validation and the closing test", least=1)
    eval_batch_size: int = setting(10, "streams in validation and the closing test", least=1)
    max_eval_steps: int = setting(-1, "most segments in a validation; -1: all", least=-1)
    test_tgt_len: int | None = setting(None, "tgt_len of `txl eval`; unset: validation's", least=1, free=True)
    test_mem_len: int | None = setting(None, "mem_len of `txl eval`; unset: validation's", least=0, free=True)
    test_clamp_len: int | None = setting(None, "clamp_len of `txl eval`; unset: validation's", least=-1, free=True)
    test_same_length: bool | None = setting(None, "same_length of `txl eval`; unset: validation's", free=True)
    test_batch_size: int | None = setting(None, "batch_size of `txl eval`; unset: validation's", least=1, free=True)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The run"""

    train_url: str = setting("runs/default", "the run folder, local or remote; unset: runs/PRESET", free=True)
    log_interval: int = setting(200, "steps between log lines", least=1, free=True)
    save_interval: int | None = setting(None, "steps between saves, besides those at validation", least=1, free=True)
    save_minutes: float = setting(30.0, "most minutes between saves", above=0, free=True)
    keep_checkpoint_max: int = setting(2, "latest checkpoints kept, besides the best", least=1, free=True)
    stop_step: int | None = setting(None, "save and stop at this step; the schedule is unchanged", least=1, free=True)
    max_minutes: float | None = setting(None, "save and exit with status 75 after this long", above=0, free=True)
    stop_deadline: float = setting(300.0, "seconds allowed to save after SIGTERM or Ctrl-C", above=0, free=True)
    restart: bool = setting(False, "continue the run in restart_dir, in this run's folder", free=True)
    restart_dir: str | None = setting(None, "the run or checkpoint that restart continues", free=True)
    pretrained: str | None = setting(None, "start from this checkpoint's weights and vocabulary", free=True)
    filter_weight: bool = setting(False, "skip pretrained tensors whose shape differs", free=True)
    tensorboard: bool = setting(True, "write TensorBoard events", free=True)
    profile: bool = setting(False, "record a few steps with MindSpore's profiler", free=True)


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    """Device, precision and memory use"""

    device_target: str = setting("auto", "where to run", choices=("auto", "Ascend", "GPU", "CPU"), free=True)
    device_id: int | None = setting(None, "the card, when there is one process", least=0, free=True)
    mode: str = setting("graph", "compiled, or step by step for debugging", choices=("graph", "pynative"), free=True)
    kernels: str = setting(
        "auto", "C++ kernels on CPU, or the portable graph", choices=("auto", "native", "graph"), free=True
    )
    jit_level: str | None = setting(None, "MindSpore's optimisation level", choices=("O0", "O1", "O2"), free=True)
    max_device_memory: str | None = setting(None, "most card memory to take, such as 30GB", free=True)
    precision_mode: str | None = setting(None, "Ascend's precision mode; unset: chosen by chip")
    deterministic: bool = setting(False, "deterministic operators on cards", free=True)
    compile_cache: bool = setting(False, "keep compiled graphs for the next start", free=True)
    fp16: bool = setting(False, "matrix products in float16, with float32 weights")
    bf16: bool = setting(False, "matrix products in bfloat16, where the device has it")
    static_loss_scale: float | None = setting(None, "a fixed loss scale", above=0)
    dynamic_loss_scale: bool | None = setting(None, "adapt the loss scale; unset: on for float16 products")
    batch_chunk: int = setting(1, "accumulate gradients over this many parts of the batch", least=1, free=True)
    recompute: bool = setting(False, "recompute each layer in the backward pass, to save memory", free=True)
    shard_optimizer: bool = setting(False, "each rank keeps only its share of the optimizer state", free=True)


GROUPS = (
    DataSettings,
    ModelSettings,
    ContextSettings,
    OptimizerSettings,
    EvaluationSettings,
    RunSettings,
    DeviceSettings,
    ConventionSettings,
)


@dataclass(frozen=True, kw_only=True)
class Config(
    ConventionSettings,
    DeviceSettings,
    RunSettings,
    EvaluationSettings,
    OptimizerSettings,
    ContextSettings,
    ModelSettings,
    DataSettings,
):
    """All the settings of a run. It cannot be built wrong or changed later."""

    def __post_init__(self) -> None:
        for name, declared in SETTINGS.items():
            declared.check(getattr(self, name))
        check_combinations(self)


SETTINGS = {field.name: Setting.of(field) for group in GROUPS for field in fields(group)}
