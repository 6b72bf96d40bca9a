"""Every setting that is known, by what it affects. A setting that is in no set is not understood.

The names are those of transformers and TRL. `dialects` gives them to other trainers' settings.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: These change neither a document's loss nor the weights' path, beyond rounding and dropout.
HARMLESS = _names(
    """
    output_dir overwrite_output_dir logging_dir logging_strategy logging_steps logging_first_step
    log_on_each_node logging_nan_inf_filter log_level log_level_replica disable_tqdm report_to
    run_name project trackio_space_id trackio_bucket_id trackio_static_space_id debug
    include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics ray_scope
    eval_strategy evaluation_strategy eval_steps eval_delay per_device_eval_batch_size
    per_gpu_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches
    eval_use_gather_object eval_accumulation_steps include_for_metrics include_inputs_for_metrics
    batch_eval_metrics bf16_full_eval fp16_full_eval metric_for_best_model greater_is_better
    eval_packing generate_during_eval do_train do_eval do_predict past_index predict_with_generate
    generation_max_length generation_num_beams generation_config
    save_only_model save_strategy save_steps save_on_each_node save_total_limit save_safetensors
    enable_jit_checkpoint restore_callback_states_from_checkpoint push_to_hub hub_token
    hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision hub_model_revision
    push_to_hub_model_id push_to_hub_organization push_to_hub_token
    tf32 use_cpu no_cuda use_mps_device use_ipex jit_mode_eval fp16_opt_level fp16_backend
    half_precision_backend mixed_precision torch_compile torch_compile_backend torch_compile_mode
    torchdynamo use_liger_kernel use_liger use_liger_loss liger_kernel_config use_cache
    torch_empty_cache_steps gradient_checkpointing gradient_checkpointing_kwargs
    activation_checkpointing activation_checkpointing_kwargs activation_offloading full_determinism
    dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
    remove_unused_columns label_names length_column_name
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend
    ddp_timeout local_rank fsdp fsdp_config fsdp_plugin_args fsdp_min_num_params
    fsdp_transformer_layer_cls_to_wrap deepspeed_plugin hf_deepspeed_config tp_size tpu_num_cores
    tpu_metrics_debug mp_parameters average_tokens_across_devices
    model_init_kwargs ref_model_init_kwargs trust_remote_code dataset_num_proc dataset_batch_size
    num_of_sequences chars_per_token pad_token pad_to_multiple_of padding_free padding_value
    label_pad_token_id disable_dropout precompute_ref_log_probs precompute_ref_batch_size
    use_logits_to_keep use_num_logits_to_keep force_use_ref_model f_alpha_divergence_coef
    discopop_tau ref_model_mixup_alpha ref_model_sync_steps base_model_attribute_name
    is_encoder_decoder unsloth_num_chunks unsloth_logit_chunk_multiplier vllm_sampling_params
    model_name_or_path model_revision tokenizer_name_or_path dtype torch_dtype attn_implementation
    use_flash_attention_2 lora_dropout lora_task_type bnb_4bit_quant_storage ignore_bias_buffers
    dataset_name dataset_config dataset_train_split dataset_test_split dataset_streaming
    dataset_mixer dataset_mixture dataset_splits dataset_configs datasets preprocessing_num_workers
    cache_dir overwrite_cache wandb_project wandb_entity wandb_run_group
    """
    # axolotl's
    """
    base_model base_model_config model_type tokenizer_type tokenizer_config tokenizer_use_fast
    tokenizer_legacy processor_type is_llama_derived_model is_mistral_derived_model strict
    dataset_prepared_path dataset_processes val_set_size test_datasets pad_to_sequence_len
    eval_sample_packing eval_batch_size eval_table_size eval_max_new_tokens
    eval_table_max_new_tokens evals_per_epoch saves_per_epoch save_first_step wandb_watch
    wandb_name wandb_run_id wandb_log_model wandb_mode use_tensorboard use_mlflow
    mlflow_experiment_name hf_use_auth_token
    flash_attention sdp_attention xformers_attention flex_attention eager_attention
    flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_qkv flash_attn_fuse_mlp
    lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_fan_in_fan_out liger_rope liger_rms_norm
    liger_layer_norm liger_glu_activation liger_swiglu liger_cross_entropy cut_cross_entropy
    liger_fused_linear_cross_entropy loss_watchdog_threshold loss_watchdog_patience bfloat16
    """
    # LlamaFactory's
    """
    dataset dataset_dir eval_dataset max_samples val_size plot_loss flash_attn use_unsloth
    enable_liger_kernel use_fast_tokenizer compute_accuracy preprocessing_batch_size
    tokenized_path quantization_method ray_run_name ray_storage_path ray_num_workers
    placement_strategy resources_per_worker use_swanlab swanlab_run_name
    """
)

#: These say how rows become documents, and which loss those have. `encodings` reads them.
ENCODING = _names(
    """
    trainer max_length truncation_mode completion_only_loss assistant_only_loss dataset_text_field
    dataset_kwargs packing_strategy eos_token chat_template chat_template_path template
    loss_type beta router_aux_loss_coef max_prompt_length last_turn_only
    """
)

#: These describe the adapter and the base that the run starts from.
MODEL = _names(
    """
    use_peft lora_r lora_alpha lora_target_modules lora_modules_to_save use_rslora use_dora
    load_in_4bit load_in_8bit bnb_4bit_quant_type use_bnb_nested_quant
    """
)

#: These change the steps, and `Arguments` models them.
STEPS = _names(
    """
    per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps seed
    data_seed train_sampling_strategy dataloader_drop_last learning_rate lr_scheduler_type
    lr_scheduler_kwargs warmup_steps optim weight_decay adam_beta1 adam_beta2 adam_epsilon
    max_grad_norm bf16 resume_from_checkpoint ignore_data_skip accelerator_config world_size
    """
)

#: These change the steps in ways that are not modelled, and leave a document's loss as it is.
OTHER_STEPS = _names(
    """
    optim_args optim_target_modules adafactor fp16 neftune_noise_alpha auto_find_batch_size
    load_best_model_at_end group_by_length sortish_sampler shuffle_dataset packing deepspeed
    parallelism_config per_gpu_train_batch_size dispatch_batches split_batches loraplus_lr_ratio
    loraplus_lr_embedding early_stopping_patience
    """
)

#: Any other setting is off at None, False, 0 or an empty value. These are off at another.
OFF = {"f_divergence_type": "reverse_kl", "loss_weights": [1.0]}
#: These are on at 0 too.
ON_AT_ZERO = _names("ld_alpha")
