"""The private and undocumented names of other libraries that the source uses.

When a new release moves one, its test here fails by name. Search the source for that name.
"""

import ast
import operator
import pkgutil
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from tests.support.models import base_model, lora_model

ROOT = Path(__file__).parents[1]

#: Names within a module.
IMPORTED = [
    "torch:_C._SetExcludeDispatchKeyGuard",
    "torch:_C._disabled_torch_function_impl",
    "torch:_C.DispatchKey.AutogradFunctionality",
    "torch:_foreach_lerp_",
    "torch:cuda._sleep",
    "torch:Tensor._make_wrapper_subclass",
    "torch:ops.aten.mm.default._schema.is_mutable",
    "torch:ops.aten._scaled_dot_product_attention_math",
    "torch:ops.mkldnn._linear_pointwise",
    "torch.autograd.forward_ad:_current_level",
    "torch.optim.adamw:adamw",
    "torch.utils._pytree:tree_map_only",
    "torch.utils.weak:WeakTensorKeyDictionary",
    "transformers:PreTrainedModel._from_config",
    "transformers:Trainer.get_decay_parameter_names",
    "transformers.loss.loss_utils:ForCausalLMLoss",
    "transformers.loss.loss_utils:LOSS_MAPPING",
    "transformers.masking_utils:causal_mask_function",
    "transformers.masking_utils:sliding_window_causal_mask_function",
    "transformers.modeling_utils:PreTrainedModel.is_backend_compatible",
    "transformers.models.gemma.modeling_gemma:GemmaRMSNorm._norm",
    "transformers.models.gemma2.modeling_gemma2:eager_attention_forward",
    "transformers.models.llama.modeling_llama:LlamaMLP",
    "transformers.models.llama.modeling_llama:LlamaRMSNorm",
    "transformers.models.llama.modeling_llama:apply_rotary_pos_emb",
    "transformers.models.llama.modeling_llama:eager_attention_forward",
    "transformers.models.olmo2.modeling_olmo2:Olmo2RMSNorm",
    "transformers.models.phi3.modeling_phi3:Phi3MLP",
    "transformers.pytorch_utils:Conv1D",
    "transformers.utils.chat_template_utils:render_jinja_template",
    "trl.chat_template_utils:get_training_chat_template",
    "trl.data_utils:extract_prompt",
    "trl.data_utils:prepare_multimodal_messages",
    "peft.tuners.lora.layer:Linear",
    "peft.tuners.lora.layer:LoraLayer",
    "peft.tuners.lora.layer:ParamWrapper",
    "peft.tuners.tuners_utils:BaseTunerLayer",
    "peft.utils.other:ModulesToSaveWrapper",
]


def _with_autocast(model):
    accelerator = Accelerator(cpu=True)
    accelerator.native_amp = True
    return accelerator.prepare_model(model)


#: Attributes of an object: how to make one, and the names.
ATTRIBUTES = {
    "torch.nn.Module": (
        torch.nn.Module,
        "_parameters _buffers _modules _non_persistent_buffers_set _forward_hooks "
        "_forward_pre_hooks _backward_hooks _backward_pre_hooks",
    ),
    "torch.Tensor": (
        lambda: torch.ones(1),
        "_base _version _backward_hooks _post_accumulate_grad_hooks",
    ),
    "a slice's autograd node": (
        lambda: torch.ones(2, requires_grad=True)[1:].grad_fn,
        "_saved_dim _saved_start",
    ),
    "a compiled module": (lambda: torch.compile(torch.nn.Module()), "_orig_mod"),
    "a module that accelerate has placed": (
        lambda: add_hook_to_module(torch.nn.Linear(1, 1), AlignDevicesHook("cpu")),
        "_old_forward _hf_hook.offload _hf_hook.no_grad",
    ),
    "a model that accelerate has prepared": (
        lambda: _with_autocast(torch.nn.Linear(1, 1)),
        "_original_forward",
    ),
    "TrainingArguments": (lambda: transformers.TrainingArguments(use_cpu=True), "_n_gpu"),
    "a transformers configuration": (
        lambda: base_model().config,
        "_attn_implementation _attn_implementation_internal",
    ),
    "a model with a loss of the user's": (
        lambda: setattr(model := base_model(), "loss_function", print) or model,
        "_loss_function",
    ),
    "a LoRA layer": (
        lambda: next(m for m in lora_model().modules() if isinstance(m, peft.tuners.lora.Linear)),
        "lora_A lora_B lora_embedding_A lora_embedding_B lora_variant scaling r merged "
        "disable_adapters active_adapters get_base_layer",
    ),
}

#: Keyword arguments of `transformers.utils.cached_file`.
KEYWORDS = ["_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"]


@pytest.mark.parametrize("name", IMPORTED)
def test_a_name_is_still_in_its_module(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_an_object_still_has_its_attributes(owner):
    make, names = ATTRIBUTES[owner]
    assert len(operator.attrgetter(*names.split(), "__class__")(make())) > 1


@pytest.mark.parametrize("name", KEYWORDS)
def test_cached_file_still_takes_its_keywords(name):
    assert name in transformers.utils.hub.cached_files.__code__.co_varnames


def test_every_private_name_in_the_source_is_listed():
    listed = " ".join([*IMPORTED, *KEYWORDS, *(names for _, names in ATTRIBUTES.values())])
    known = {
        *listed.replace(":", " ").replace(".", " ").split(),
        "_",
        "_replace",
        "_asdict",
        "_fields",
    }
    used = set()
    for file in [*ROOT.glob("gramkernels/**/*.py"), *ROOT.glob("python/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            match node:
                case ast.FunctionDef(name=name) | ast.Attribute(attr=name, ctx=ast.Store()):
                    known.add(name)
                case ast.Attribute(value=ast.Name("self" | "cls")):
                    pass
                case ast.Attribute(attr=name) | ast.alias(name) | ast.Constant(str(name)):
                    used.add(name)
    private = {name for name in used if name.isidentifier() and name[0] == "_" != name[1:2]}
    assert private - known == set()


def test_only_compat_has_the_private_names_of_libraries_above_torch():
    torchs = "torch.nn.Module", "torch.Tensor", "a slice's autograd node", "a compiled module"
    names = {name.rpartition(":")[2].rpartition(".")[2] for name in IMPORTED if name[:5] != "torch"}
    names |= {
        n for owner, (_, own) in ATTRIBUTES.items() if owner not in torchs for n in own.split()
    }
    private = {name for name in [*names, *KEYWORDS] if name[0] == "_"} - {"_norm"}
    private |= {"lora_A", "lora_variant", "_hf_hook"}
    for file in ROOT.glob("python/**/*.py"):
        words = set(re.findall(r"\w+", file.read_text("utf-8")))
        assert file.parent.name == "compat" or not words & private, file
