"""The private names that the files beside and below this one, and the table of patches, rely on."""

import torch

from lightning_hsdp.support.libraries import check_names, is_among

_FSDP = "torch.distributed.fsdp._fully_shard"
# Those that every run needs. Importing the package checks them.
NAMES = {
    "torch": "_foreach_copy_ _foreach_mul_ _foreach_norm",
    "torch:Tensor": "_make_wrapper_subclass _use_count _version _backward_hooks _post_accumulate_grad_hooks",
    "torch:UntypedStorage": "_cdata",
    "torch._dynamo": "config",
    "torch._dynamo.eval_frame": "skip_code",
    "torch._dynamo.trace_rules": "_allowed_callable_ids",
    "torch._dynamo.exc": "SkipFrame",
    "torch._dynamo.variables:TensorVariable": "method_attr_data method_attr_grad? class_type",
    "torch._guards": "TracingContext",
    "torch._ops:OpOverload": "_schema",
    "torch._C": "_are_functorch_transforms_active _set_throw_on_mutable_data_ptr _current_autograd_node _disabled_torch_function_impl _dispatch_has_kernel_for_dispatch_key _current_graph_task_id _DisableAutocast _DisableFuncTorch _dispatch_get_all_op_names _dispatch_tls_is_dispatch_key_excluded _has_storage _is_fwd_grad_enabled _storage_id _storage_Use_Count _swap_tensor_impl DisableTorchFunction DisableTorchFunctionSubclass TensorBase",
    "torch._C._functions": "AccumulateGrad",
    "torch.autograd.profiler": "_is_profiler_enabled",
    "torch.autograd.profiler:profile": "_start_trace",
    "torch.autograd.function:BackwardCFunction": "_forward_cls",
    "torch._C:_FunctionBase": "_sequence_nr _set_sequence_nr",
    "torch.autograd": "_enable_record_function _engine_run_backward _get_sequence_nr _profiler_enabled",
    "torch.autograd.graph": "_engine_run_backward",
    f"{_FSDP}._fsdp_api": "ReduceScatter",
    "torch.optim.optimizer": "_foreach_supported_types _global_optimizer_pre_hooks _global_optimizer_post_hooks",
    "torch.utils._foreach_utils": "_foreach_supported_types",
    "torch.nn.modules.module": "_has_any_global_hook",
    "torch._subclasses.fake_tensor": "is_fake",
    "torch.distributed._functional_collectives": "all_gather_inplace all_reduce_inplace",
    "torch.nn:Module": "_apply _backward_pre_hooks _backward_hooks _modules _parameters _buffers _non_persistent_buffers_set _forward_pre_hooks _forward_hooks _forward_pre_hooks_with_kwargs _forward_hooks_with_kwargs _load_from_state_dict _load_state_dict_post_hooks _metadata",
    "torch.nn.modules.batchnorm": "_NormBase",
    "torch.library:Library": "_destroy",
    "torch.ops._c10d_functional": "all_reduce?",
    "torch.ops.aten": "_local_scalar_dense?",
    "torch.optim:Adam": "_init_group _optimizer_step_pre_hooks _optimizer_step_post_hooks",
    "torch.overrides": "_get_current_function_mode_stack",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    "torch.utils._mode_utils": "no_dispatch",
    "torch.utils._pytree": "tree_leaves tree_map_only",
    "torch.distributed:ProcessGroup": "_get_backend _get_sequence_number_for_group",
    "torch.distributed._composable.contract": "REGISTRY_KEY STATE_KEY",
    "torch.distributed._composable_state": "_module_state_mapping",
    "torch.distributed.distributed_c10d": "_get_default_store _resolve_process_group",
    "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
    "torch.distributed.tensor:DTensor": "_local_tensor _spec _op_dispatcher",
    "torch.distributed.tensor._dispatch:OpDispatcher": "_custom_op_handlers",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta",
    f"{_FSDP}._fsdp_common": "FSDPMeshInfo TrainingState",
    f"{_FSDP}._fsdp_param:FSDPParam": "unsharded_param unsharded_accumulated_grad? _unsharded_param _unsharded_inner_tensors init_unsharded_param _orig_size _contiguous_orig_stride _sharding_spec _module_info _setattr_on_modules all_gather_outputs sharded_param padded_sharded_param_size grad_offload_event init_dtype_attrs param_dtype reset_sharded_param",
    f"{_FSDP}._fsdp_param:ParamModuleInfo": "module param_name shared_modules shared_param_names",
    f"{_FSDP}._fsdp_param_group:FSDPCommContext": "post_forward_order all_gather_copy_in_stream",
    f"{_FSDP}._fsdp_state:FSDPStateContext": "all_states iter_forward_root post_backward_final_callback_queued",
    f"{_FSDP}._fully_shard": "cls_to_fsdp_cls",
    f"{_FSDP}._fsdp_state": "_get_module_fsdp_state",
    f"{_FSDP}._fsdp_param_group": "record_function",
    f"{_FSDP}._fsdp_param_group:FSDPParamGroup": "all_reduce_grads device force_sum_reduction_for_comms fsdp_params gradient_divide_factor is_unsharded mesh_info reshard_after_backward unshard wait_for_unshard post_forward reshard _to_unsharded _register_post_backward_hook post_backward finalize_backward use_training_state _record_post_forward _to_sharded _training_state _all_gather_result _all_reduce_hook _is_hsdp _reduce_scatter_comm _post_reduce_event _init_mp_dtypes _partial_reduce_output _partial_reduce_output_layout? _set_unsharded_grad_dtypes?",
    f"{_FSDP}._fsdp_state:FSDPState": "_training_state _lazy_init _fsdp_param_group _mp_policy _comm_ctx _state_ctx _device_handle _pre_forward _post_forward _pre_backward _register_pre_backward_hook _root_post_backward_final_callback _pre_forward_hook_handle _post_forward_hook_handle",
    "torchmetrics:Metric": "_defaults _device",
}
# Those that only one feature needs, and which that feature checks.
FEATURES = {
    "`EMA`": {"torch": "_foreach_lerp_"},
    "`lightning-hsdp plan`": {"torch._subclasses.fake_tensor": "FakeTensorMode"},
    "`precision='16-mixed'`": {
        "torch.amp:GradScaler": "_per_optimizer_states _unscale_grads_ _step_supports_amp_scaling?"
    },
    "Recording how a model is built or converted": {"torch.nn.init": "_no_grad_trunc_normal_"},
    "A tensor axis, or an optimizer on owners,": {"torch._C._nn": "unflatten_dense_tensors"},
    "A wrap policy object": {"torch.distributed.fsdp.wrap:CustomPolicy": "_run_policy"},
    "Saving a sharded checkpoint": {"torch.distributed.checkpoint.filesystem": "_StorageInfo"},
    "`dcp.async_save`": {
        "torch.distributed.checkpoint._state_dict_stager:StateDictStager": "deepcopy_with_tensor_offload"
    },
}
TESTED = ("2.11", "2.13", "2.16")


def is_tested() -> bool:
    """On any other version, `engine/self_check.py` runs at set-up."""
    return is_among(torch.__version__, TESTED)


def require(feature: str) -> None:
    check_names("torch", torch.__version__, TESTED, FEATURES[feature], feature)


check_names("torch", torch.__version__, TESTED, NAMES)
