import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from tests.tiny import FAMILIES, MOE_FAMILIES, assert_same_routes, reference, tiny_model
from tests.trainer_bridge.rollouts import make_rollout, route_shape
from trainer_bridge import collate, replay_routes, token_logprobs

PACKS_WELL = Version(transformers.__version__) >= Version("5.27")


class RiggedTopK(TorchFunctionMode):
    """The reference: each family's own router code, with `topk` returning the given experts."""

    def __init__(self, routes, experts):
        super().__init__()
        self.experts = experts
        self.layers = iter(torch.from_numpy(routes).long().unbind(1))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        # GLM also ranks groups, and the experts within each.
        if func in (torch.topk, torch.Tensor.topk) and args[0].shape[1:] == (self.experts,):
            experts = next(self.layers)
            return args[0].gather(1, experts), experts
        return func(*args, **kwargs or {})


def rollouts_for(model):
    shape = route_shape(model)
    return [make_rollout(p, n, seed=p, **shape) for p, n in [(5, 7), (3, 1), (8, 2)]]


def expected_logprobs(model, rollouts):
    """One unpadded rollout at a time. Leaves the gradient of their sum in `model`."""
    values = []
    for rollout in rollouts:
        ids = torch.tensor(rollout.prompt_ids + rollout.token_ids)
        with RiggedTopK(rollout.routes, route_shape(model)["experts"]):
            logits = model(ids[None, :-1], use_cache=False).logits[0]
        logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        values.append(logprobs[len(rollout.prompt_ids) - 1 :])
    torch.cat(values).sum().backward()
    return torch.cat(values)


def replayed_logprobs(model, rollouts, layout="right"):
    batch = collate(rollouts, layout=layout).to(next(model.parameters()).device)
    with replay_routes(model, batch.routes):
        logprobs = token_logprobs(model(**batch.model_inputs()).logits, batch)
        logprobs.sum().backward()
    return logprobs[batch.completion_mask].cpu()


def gradients(model):
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}


def assert_replays(model, layout="right", prepare=lambda model: model, rollouts=None):
    rollouts, twin = rollouts or rollouts_for(model), copy.deepcopy(model)
    expected = expected_logprobs(twin, rollouts)
    actual = replayed_logprobs(prepare(model), rollouts, layout)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(model), gradients(twin), atol=1e-3, rtol=1e-3)


def checkpointed(reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model.train()

    return prepare


@pytest.mark.parametrize("layout", ["right", "left", "packed"])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_forced_experts_give_the_reference_values_and_gradients(family, layout):
    recurrent = "linear_num_key_heads" in FAMILIES[family]
    if layout == "packed" and (recurrent or (family == "gpt_oss" and not PACKS_WELL)):
        pytest.skip("refused, as another test shows")
    model = tiny_model(family, **{"floor_scale": 64} if family == "llama4_text" else {})
    assert_replays(model, layout)
    routers = [g for n, g in gradients(model).items() if ".gate." in n or ".router." in n]
    assert routers and all(gradient.abs().max() > 1e-3 for gradient in routers)


@pytest.mark.parametrize(
    ("family", "config", "layout", "misread"),
    [
        ("llama4_text", {"floor_scale": 8}, "left", True),
        ("llama4_text", {"floor_scale": 8}, "right", False),
        ("llama4_text", {"floor_scale": 64, "attention_chunk_size": 7}, "packed", not PACKS_WELL),
        ("gpt_oss", {}, "packed", not PACKS_WELL),
        ("qwen3_5_moe_text", {}, "packed", True),
        ("qwen3_next", {}, "packed", True),
    ],
)
def test_layouts_that_transformers_misreads_are_refused(family, config, layout, misread):
    model = tiny_model(family, **config)
    rollouts = rollouts_for(model)
    batches = [collate(rollouts, layout=name) for name in (layout, "right")]
    plain = [
        token_logprobs(model(**b.model_inputs()).logits, b)[b.completion_mask] for b in batches
    ]
    assert torch.allclose(*plain, atol=1e-4) != misread
    with pytest.raises(ValueError, match="pad on the right") if misread else nullcontext():
        replayed_logprobs(model, rollouts, layout)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "olmoe", "glm4_moe"])
def test_gate_weights_follow_the_checkpoints_normalization(family):
    assert_replays(tiny_model(family, norm_topk_prob=not tiny_model(family).config.norm_topk_prob))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_recomputed_layers_replay_too(family, reentrant):
    assert_replays(tiny_model(family), prepare=checkpointed(reentrant))


@pytest.mark.gpu
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_replay_on_a_gpu(family):
    assert_replays(tiny_model(family), prepare=lambda model: checkpointed(False)(model.cuda()))


def by_flag(model, reentrant):
    checkpointed(reentrant)(model)


def by_wrapper(model, reentrant):
    kind = wrappers.CheckpointImpl["REENTRANT" if reentrant else "NO_REENTRANT"]
    wrap = partial(wrappers.checkpoint_wrapper, checkpoint_impl=kind)
    wrappers.apply_activation_checkpointing(model, wrap, lambda m: m in model.model.layers)


def by_function(model, reentrant):
    for layer in model.model.layers:
        layer.mlp.forward = partial(checkpoint, layer.mlp.forward, use_reentrant=reentrant)


def around_compiled_code(model, reentrant):
    for layer in model.model.layers:
        layer.mlp.compile(backend="eager")
    by_wrapper(model, reentrant)


def by_hooks(model, reentrant):
    for layer in model.model.layers:
        composable_checkpoint(layer)


def as_a_whole(model, reentrant):
    whole = model.forward

    def forward(input_ids, **inputs):
        embedded = model.model.embed_tokens(input_ids)
        logits = checkpoint(
            lambda x: whole(inputs_embeds=x, **inputs).logits, embedded, use_reentrant=reentrant
        )
        return transformers.modeling_outputs.CausalLMOutput(logits=logits)

    model.forward = forward


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "apply", [by_flag, by_wrapper, by_function, around_compiled_code, by_hooks, as_a_whole]
)
def test_checkpointing_replays_inside_the_block_and_is_refused_after_it(apply, reentrant):
    model, twin = tiny_model("mixtral"), tiny_model("mixtral")
    rollouts = rollouts_for(model)
    apply(model, reentrant)
    expected_logprobs(twin, rollouts)
    replayed_logprobs(model, rollouts)
    actual, expected = (list(gradients(m).values()) for m in (model, twin))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)

    batch = collate(rollouts)
    for later in nullcontext(), replay_routes(model, batch.routes.flip(0)):
        with replay_routes(model, batch.routes):
            loss = model(**batch.model_inputs()).logits.sum()
        with later, pytest.raises(RuntimeError, match="call backward inside replay_routes"):
            loss.backward()
    model(**batch.model_inputs()).logits.sum().backward()


def test_a_checkpointed_forward_before_the_block_is_refused():
    model = checkpointed(True)(tiny_model("mixtral"))
    batch = collate(rollouts_for(model))
    loss = model(**batch.model_inputs()).logits.sum()
    with replay_routes(model, batch.routes), pytest.raises(RuntimeError, match="replay_routes"):
        loss.backward()


def test_without_checkpointing_backward_may_follow_the_block():
    model, twin = tiny_model("mixtral"), tiny_model("mixtral")
    batch = collate(rollouts := rollouts_for(model))
    with replay_routes(model, batch.routes), torch.autograd.graph.save_on_cpu():
        with torch.no_grad():
            model(**batch.model_inputs())
        logprobs = token_logprobs(model(**batch.model_inputs()).logits, batch)
    logprobs.sum().backward()
    expected_logprobs(twin, rollouts)
    torch.testing.assert_close(gradients(model), gradients(twin), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"target_parameters": ["router.weight"]}, {"modules_to_save": ["router"]}],
    ids=["attention", "adapted router", "copied router"],
)
def test_replay_reaches_through_peft(options):
    model = tiny_model("granitemoe")
    rollouts = rollouts_for(model)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    assert_replays(get_peft_model(model, config), rollouts=rollouts)


def test_replay_reaches_through_ddp(tmp_path):
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        assert_replays(tiny_model("olmoe"), prepare=torch.nn.parallel.DistributedDataParallel)
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_that_was_compiled_without_replay_still_replays():
    def compile_and_warm_up(model):
        for layer in model.model.layers:
            layer.mlp.compile(backend="eager")
        model(**collate(rollouts_for(model)).model_inputs())
        return model

    model = tiny_model("qwen3_moe")
    assert_replays(model, prepare=compile_and_warm_up)
    with torch.compiler.set_stance("fail_on_recompile"):
        replayed_logprobs(model, rollouts_for(model))


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_agreeing_routes_free_routes_and_leaving_the_block_change_no_bit(family):
    model = tiny_model(family)
    batch = collate(rollouts_for(model)[:1])
    plain = model(batch.input_ids).logits
    with replay_routes(model, batch.routes, force=False) as own:
        assert torch.equal(model(batch.input_ids).logits, plain)
    assert_same_routes(own[0, :-1].numpy(), reference(model, batch.input_ids[0]))
    for routes in (own.flip(-1), torch.full_like(own, -1)):
        with replay_routes(model, routes):
            assert torch.equal(model(batch.input_ids).logits, plain)
    with pytest.raises(KeyError), replay_routes(model, batch.routes):
        assert not torch.allclose(model(batch.input_ids).logits, plain, atol=1e-2)
        raise KeyError
    assert torch.equal(model(batch.input_ids).logits, plain)


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (None, "routes=True"),
        (torch.tensor([[[[0, 1]]]]), r"shape \[batch, length, 2, 2\]"),
        (torch.tensor([[[[0, 1], [2, 4]]]]), r"routes\[0, 0, 1\] is \[2, 4\]"),
        (torch.tensor([[[[0, -1], [2, 3]]]]), r"is \[0, -1\]"),
        (torch.tensor([[[[1, 1], [2, 3]]]]), "different experts from 0 to 3"),
        (torch.tensor([[[[0, 1], [2, 3]]]]), "got 5 tokens, but routes for 1 x 1"),
    ],
)
def test_routes_that_do_not_fit_are_refused(routes, message):
    model = tiny_model("mixtral")
    with pytest.raises(ValueError, match=message), replay_routes(model, routes):
        model(torch.arange(5)[None])


def test_dense_models_and_nested_blocks_are_refused():
    model, routes = tiny_model("mixtral"), torch.full((1, 1, 2, 2), -1)
    with pytest.raises(ValueError, match="LlamaForCausalLM has no router"):
        replay_routes(tiny_model("llama"), routes).__enter__()
    with replay_routes(model, routes), pytest.raises(RuntimeError, match="already inside"):
        replay_routes(model, routes).__enter__()
