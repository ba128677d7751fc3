"""Training on DeepSpeed and Megatron-core, on CPU."""

import functools
import gc

import oracle
import torch
from ranks import witnessed
from torch import distributed as dist
from torch_programs import STATE, loss_of, model_of

import trainprobe


def deepspeed_engine(stage, precision="bf16", frozen=False, **more):
    import deepspeed
    from deepspeed.comm import torch as backend

    backend.build_shm_op = lambda: None  # optional, and takes minutes to compile
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True  # it is only slow
    type(deepspeed.get_accelerator()).supported_dtypes = lambda _: [torch.float32, torch.bfloat16, torch.float16]
    model = model_of()
    model[0].requires_grad_(not frozen)
    groups = [{"params": [p for p in model.parameters() if p.requires_grad and p.ndim == ndim]} for ndim in (2, 1)]
    zero = {"stage": stage, "sub_group_size": 100, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
    config |= {"zero_optimization": zero, **({precision: {"enabled": True}} if precision else {}), **more}
    base = torch.optim.AdamW(groups, 0.01)
    return deepspeed.initialize(model=model, optimizer=base, config=config)[0], base


def _deepspeed(attach, stage, precision="bf16", given="optimizer", **more):
    from deepspeed import utils

    engine, base = deepspeed_engine(stage, precision, **more)
    gc.freeze()  # as large jobs do, which hides the engine from `gc.get_objects`
    attach(engine, {"optimizer": engine.optimizer, "base": base, "none": None}[given])
    witness, named = oracle.Witness(), dict(engine.module.named_parameters())
    dtype = torch.bfloat16 if precision else torch.float32

    @torch.no_grad()
    def see(scope, get):
        witness.see(scope, {name: get(p) for name, p in named.items()})

    def full_grad(p):
        """Before 0.20, the getter does not give what `BF16_Optimizer` has summed in fp32."""
        sums = getattr(engine.optimizer, "fp32_groups_gradients", ())
        for weights, gradients in zip(getattr(engine.optimizer, "bf16_groups", ()), sums, strict=False):
            for weight, gradient in zip(weights, gradients, strict=True):
                if weight is p:
                    return gradient.view_as(p)
        return utils.safe_get_full_grad(p)

    for witness.step in range(3):
        for micro in range(2):
            engine.backward(loss_of(engine, 100 * witness.step + 10 * micro + dist.get_rank(), dtype))
            if micro:
                see("param_pre", utils.safe_get_full_fp32_param), see("grad", full_grad)
            engine.step()
        if stage < 3:  # else the getters miss all groups but the first
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
        see("param_post", utils.safe_get_full_fp32_param)
        for key in STATE:
            see(key, lambda p, key=key: utils.safe_get_full_optimizer_state(p, key))
    return witness


zero1 = witnessed(functools.partial(_deepspeed, stage=1))
zero1_fp32_sums = witnessed(functools.partial(_deepspeed, stage=1, data_types={"grad_accum_dtype": "fp32"}))
zero2 = witnessed(functools.partial(_deepspeed, stage=2, given="base"))
zero2_fp32 = witnessed(functools.partial(_deepspeed, stage=2, precision=None))
zero3 = witnessed(functools.partial(_deepspeed, stage=3, given="none"))


def _scaled_and_clipped(out, stage):
    """The first steps overflow. Returns which were skipped."""
    engine, _ = deepspeed_engine(
        stage,
        None,
        stage == 3,
        fp16={"enabled": True, "initial_scale_power": 18, "hysteresis": 1},
        gradient_clipping=0.1,
    )
    scaling = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
    if stage == 0:  # the unfused optimizer ignores the initial scale
        scaling.cur_scale = 2.0**18
    skipped = []
    with trainprobe.attach(engine, engine.optimizer, out=out, strict=True):
        for step in range(8):
            for _ in range(2):
                loss = loss_of(engine, step + dist.get_rank(), torch.float16)
                # Without ZeRO, later DeepSpeeds unscale gradients that their backward has never scaled.
                by_hand = not stage and scaling is not engine.optimizer
                engine.backward(loss.float() * scaling.cur_scale if by_hand else loss)
                engine.step()
            skipped.append(not engine.was_step_applied())
    return skipped


zero0_fp16, zero2_fp16, zero3_fp16 = (functools.partial(_scaled_and_clipped, stage=stage) for stage in (0, 2, 3))


def megatron_on_cpu():
    """Megatron asks for CUDA by name."""

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            kwargs = {k: "cpu" if k == "device" and str(v).startswith("cuda") else v for k, v in (kwargs or {}).items()}
            if func is torch.Tensor.type and len(args) == 1 and not kwargs:
                return func(*args).replace("torch.", "torch.cuda.")
            return args[0] if func is torch.Tensor.cuda else func(*args, **kwargs)

    torch.cuda.current_device = lambda: "cpu"
    return OnCpu()


def _megatron(attach, distributed=False, bf16=True, tensor=1, stages=1, stride=1):
    from megatron.core import parallel_state as state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
    from megatron.core.transformer import TransformerConfig

    state.destroy_model_parallel()
    state.initialize_model_parallel(tensor, stages, 2 if stages > 1 else None)
    dtype = torch.bfloat16 if bf16 else torch.float32
    config = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8, bf16=bf16, params_dtype=dtype)
    with megatron_on_cpu():
        models = [model_of(chunk + 2 * state.get_pipeline_model_parallel_rank(), dtype) for chunk in range(stages)]
        for model in models:
            model[3].float()  # a group then has parameters of both types
            model[3].register_forward_pre_hook(lambda _, args: args[0].float())
            model[3].register_forward_hook(lambda _, args, result: result.to(dtype))
            set_tensor_model_parallel_attributes(model[2].weight, True, 1, stride)
            model[4].weight.allreduce = False  # an expert's, which gets an optimizer of its own in a chain
            model.config = config
        wrapping = DistributedDataParallelConfig(use_distributed_optimizer=distributed, grad_reduce_in_fp32=True)
        chunks = [DistributedDataParallel(config, wrapping, model) for model in models]
        options = {"lr": 0.01, "bf16": bf16, "params_dtype": dtype, "use_distributed_optimizer": distributed}
        optimizer = get_megatron_optimizer(OptimizerConfig(clip_grad=0.0, **options), chunks)
        assert len(optimizer.chained_optimizers) == 2
        attach(chunks, optimizer)
        return _megatron_steps(state, chunks, optimizer, distributed, dtype)


def _megatron_steps(state, chunks, optimizer, distributed, dtype):
    witness = oracle.Witness()

    def see(scope):
        """Each rank offers what its inner optimizers hold, with where that is in the parameter."""
        offers = []
        for number, chunk in enumerate(chunks):
            for name, p in chunk.module.named_parameters():
                link = optimizer.chained_optimizers[name == "4.weight"]
                if distributed and p not in link.model_param_gbuf_map:
                    continue
                span = link._get_model_param_range_map(p)["param"] if distributed else None
                span = slice(span.start, span.end) if span else slice(None)
                held = [q for g in link.optimizer.param_groups for q in g["params"]]
                main = getattr(p, "main_param", None)
                main = next(q for q in held if q.data_ptr() == p.view(-1)[span].data_ptr()) if main is None else main
                value = (
                    p.main_grad.view(-1)[span]
                    if scope == "grad"
                    else link.optimizer.state[main][scope]
                    if scope in STATE
                    else main
                )
                key = f"{state.get_pipeline_model_parallel_rank()} {number} {name}"
                column = state.get_tensor_model_parallel_rank() if name == "2.weight" else 0
                offers.append((key, column, p.shape, span, value.detach().flatten().clone()))
        dist.all_gather_object(everyone := [None] * dist.get_world_size(), offers)
        wholes = {}
        for key, column, shape, span, value in (offer for some in everyone for offer in some):
            wholes.setdefault(key, {}).setdefault(column, torch.full(shape, torch.nan)).view(-1)[span] = value
        witness.see(scope, {key: torch.cat([parts[c] for c in sorted(parts)], -1) for key, parts in wholes.items()})

    for witness.step in range(3):
        optimizer.zero_grad()
        for chunk in chunks:
            chunk.zero_grad_buffer()
            loss_of(chunk, witness.step + 10 * state.get_data_parallel_rank(), dtype).backward()
            chunk.finish_grad_sync()
        see("param_pre"), see("grad")
        optimizer.step()
        for scope in ("param_post", *STATE):
            see(scope)
    return witness


megatron_fp32 = witnessed(functools.partial(_megatron, bf16=False))
megatron_mixed = witnessed(_megatron)
megatron_distributed = witnessed(functools.partial(_megatron, distributed=True))
megatron_tensor_parallel = witnessed(functools.partial(_megatron, distributed=True, tensor=2))
megatron_virtual_pipeline = witnessed(functools.partial(_megatron, distributed=True, stages=2))
megatron_strided = witnessed(functools.partial(_megatron, tensor=2, stride=2))


def megatron_rematerialised(out):
    """Since 0.21, ranks may cut their slice of a weight again. These are the attributes that say so."""
    from megatron.core import parallel_state as state
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer.optimizer import FP32Optimizer

    state.destroy_model_parallel()
    state.initialize_model_parallel(1, 1)
    whole, model = torch.arange(64.0).view(16, 4), torch.nn.Linear(4, 4, bias=False)
    model.weight.data = whole.chunk(4)[dist.get_rank()].clone()
    vars(model.weight).update(is_gtp_weight_remat=True, group=dist.group.WORLD, pad_length=0)
    model.weight.tensor_model_parallel, model.weight.main_grad = False, torch.ones(4, 4)
    with megatron_on_cpu():
        optimizer = FP32Optimizer(torch.optim.SGD(model.parameters()), OptimizerConfig(clip_grad=0.0), None)
        with trainprobe.attach(model, optimizer, out=out, strict=True):
            optimizer.step()
    return whole
