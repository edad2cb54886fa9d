"""Takes TRL's rollouts from the sampler, and its log-probabilities from those rollouts."""

from contextlib import ExitStack
from typing import Any

import torch
from accelerate.utils import gather_object, is_peft_model
from torch import Tensor
from torch.nn.functional import pad
from trl.trainer.utils import entropy_from_logits

from sampler_protos.types import Rollout
from sampler_specs.family import Family, all_families
from sampler_specs.reading import family_name
from trainer_bridge.batching import Batch, collate
from trainer_bridge.client import SamplerClient
from trainer_bridge.exact import exact_logprobs, make_exact
from trainer_bridge.logprobs import token_logprobs
from trainer_bridge.mismatch import Mismatch, MismatchWatchdog, measure_mismatch
from trainer_bridge.replay import replay_routes
from trainer_bridge.sync import SyncOptions
from trainer_bridge.trl import prompts
from trainer_bridge.trl.episodes import Episodes
from trainer_bridge.trl.resumable import ResumableGRPOTrainer
from trainer_bridge.trl.sampler_link import SamplerLink

_STOP_KEYS = "stop", "stop_strings"
"""vLLM's and transformers' names for stop strings in `generation_kwargs`."""


class SamplerGRPOTrainer(ResumableGRPOTrainer):
    def __init__(
        self,
        *args: Any,
        sampler: str | SamplerClient,
        replay: bool = True,
        exact: bool = False,
        sleep: bool = False,
        sync_options: SyncOptions | None = None,
        adapter: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Takes `GRPOTrainer`'s arguments, and the sampler's address or a client.

        `replay` forces the sampler's experts in the loss, and `exact` computes the loss with the
        sampler's kernels. `sleep` has a sampler on the same GPU give up its memory between
        generations. `sync_options` go to `sync_weights`. With `adapter`, the model's LoRA adapter
        is served unmerged under that name, and they go to `sync_adapter`.
        """
        # Checked first, or TRL would start vLLM.
        config = kwargs.get("args", args[2] if len(args) > 2 else None)
        if config is not None and config.use_vllm:
            raise ValueError("SamplerGRPOTrainer takes the place of vLLM: set use_vllm=False")
        super().__init__(*args, **kwargs)
        self._exact, self._config = exact, self.model.config.get_text_config()
        self._stop = _stop_strings(self.args.generation_kwargs or {})
        self._refuse_unsupported()
        client = SamplerClient(sampler) if isinstance(sampler, str) else sampler
        self._link = SamplerLink(client, self.accelerator, sync_options or {}, sleep, adapter)
        if adapter is not None:
            self._check_adapter(adapter)
        self._replay = replay
        autocast = self.accelerator.mixed_precision != "no"
        self._watchdog = MismatchWatchdog(self.model, client.status(), autocast=autocast)
        self._datasets: dict[bool, tuple[Any, str]] = {}
        """The latest data set and its name: for training under True, otherwise under False."""
        self._rollouts: list[Rollout] = []
        """The rows of the batch that TRL is working on."""
        self._passes: list[str] = []
        """What TRL's next calls for log-probabilities are for; after these, the reference."""
        self._until_backward = ExitStack()
        self._exact_modes: list[ExitStack] = []

    @property
    def client(self) -> SamplerClient:
        return self._link.client

    @client.setter
    def client(self, client: SamplerClient) -> None:
        self._link.client = client

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Leaves the sampler awake, with the final weights, and the model out of exact mode."""
        self._leave_exact_mode()
        try:
            with self._link.loop():
                result = super().train(*args, **kwargs)
        finally:
            self._leave_exact_mode()
        self._link.serve(self.model, self.state.global_step)
        return result

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._link.loop():
            return super().evaluation_loop(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._until_backward:
            return super().training_step(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _refuse_unsupported(self) -> None:
        config, state = self.args, self.accelerator.state
        other_kwargs = [name for name in config.generation_kwargs or {} if name not in _STOP_KEYS]
        unsupported = {
            "rollout_func": self.rollout_func,
            "tools with max_completion_length=None": self.tools and not self.max_completion_length,
            "vision models (for text alone, pass a tokenizer as processing_class)": self._is_vlm,
            "min_p": config.min_p,
            "repetition_penalty": config.repetition_penalty != 1,
            **{f"generation_kwargs[{name!r}]": True for name in other_kwargs},
            # TRL would mask every completion that a stop string has ended.
            "stop strings with mask_truncated_completions": (
                self._stop and config.mask_truncated_completions
            ),
            "use_transformers_continuous_batching": self.use_transformers_continuous_batching,
            "temperature=0": config.temperature == 0,
            "an entropy bonus in exact mode": self._exact and self._entropy_bonus_enabled,
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP version 1": self.is_fsdp_enabled and not state.is_fsdp2,
            "vespo with a sequence-level vllm_importance_sampling_mode": (
                config.loss_type == "vespo"
                and config.vllm_importance_sampling_correction
                and config.vllm_importance_sampling_mode.startswith("sequence")
            ),
        }
        if names := [name for name, used in unsupported.items() if used]:
            raise ValueError(f"SamplerGRPOTrainer does not support {', '.join(names)}")

    def _check_adapter(self, name: str) -> None:
        model: Any = self.model
        if not is_peft_model(model):
            raise ValueError(f"adapter={name!r} needs a PEFT model, or peft_config")
        if name in model.peft_config and model.active_adapters != [name]:
            raise ValueError(
                f"adapter={name!r} names one of the model's, which must be the only active one"
            )
        if not self.client.status().max_adapters:
            raise ValueError(f"adapter={name!r} needs a sampler started with --max-adapters")

    def _enter_exact_mode(self) -> None:
        """As late as possible: the models must be on their device, and sharded."""
        if not self._exact or self._exact_modes:
            return
        status = self.client.status()
        if not status.bit_exact:
            raise ValueError("exact=True needs a bit-exact sampler: its Triton kernels, on a GPU")
        dtypes = {"dtype": getattr(torch, status.dtype), "expert_dtype": status.expert_dtype}
        merge = self._link.adapter is None
        for model in (self.model, self.ref_model):
            if model is not None:
                self._exact_modes.append(make_exact(model, **dtypes, merge_lora=merge))

    def _leave_exact_mode(self) -> None:
        while self._exact_modes:
            self._exact_modes.pop().close()

    def _get_dataloader(self, dataset: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        if description == "Training":
            # Not `dataset`: TRL has already shuffled and repeated a stream.
            self._datasets[True] = self.train_dataset, "the training set"
            self._check_rows(*self._datasets[True])
            planned = self.eval_dataset if self.args.eval_strategy != "no" else {}
            named = planned if isinstance(planned, dict) else {None: planned}
            for name, rows in named.items():
                self._check_rows(rows, "the evaluation set" + (f" {name!r}" if name else ""))
        else:
            self._datasets[False] = dataset, f"the {description.lower()} set"
            self._check_rows(*self._datasets[False])
        return super()._get_dataloader(dataset, description, *args, **kwargs)

    def _check_rows(self, dataset: Any, name: str, *, quick: bool = True) -> None:
        def tokenize(texts: list[Any]) -> Any:
            return self._tokenize_prompts(texts)[0]

        if self.environment_factories is None:  # Otherwise a row is only a part of its prompt.
            limit = self.client.status().max_model_len
            prompts.check_rows(dataset, name, tokenize, limit, quick=quick)

    def _check_prompts(self, prompt_ids: list[list[int]], limit: int) -> None:
        """For what the quick check skipped, such as the rows of a stream."""
        for ids in prompt_ids:
            if cause := prompts.fault(ids, limit):
                if self.model.training in self._datasets:
                    self._check_rows(*self._datasets[self.model.training], quick=False)
                raise ValueError(f"a prompt {cause}: {self._tokenizer.decode(ids)!r:.100}")

    def _generate(self, prompts: list[Any]) -> Any:
        self._enter_exact_mode()
        self._max_model_len = self.client.status().max_model_len
        max_tokens = self.max_completion_length or self._max_model_len
        self._episodes = Episodes(self.client, max_tokens, self._stop, self.eos_token_ids)
        self._link.serve(self.model, self.state.global_step)
        output = super()._generate(prompts)
        self._rollouts = self._episodes.rollouts
        self._link.finish(self._rollouts, self.state.global_step)
        return output

    def _tool_call_loop(self, *args: Any) -> Any:
        # TRL does not say which rows a later turn is for. But it hands that turn those rows'
        # entries of its last argument, the multimodal fields.
        args = *args[:-1], {"rows": range(len(self._episodes.rollouts))}
        return super()._tool_call_loop(*args)  # type: ignore[no-untyped-call]

    def _generate_single_turn(
        self,
        prompt_ids: list[list[int]],
        images: Any,
        multimodal_fields: dict[str, Any],
        num_generations: int,
        has_tool_images: bool = False,
    ) -> Any:
        if has_tool_images:
            raise ValueError("SamplerGRPOTrainer does not support tools that return images")
        if "rows" in multimodal_fields:
            return self._episodes.extend(multimodal_fields["rows"], prompt_ids)
        self._check_prompts(prompt_ids, self._max_model_len)
        return self._episodes.start(
            prompt_ids,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k or 0,
            # From torch's generator, which TRL seeds and its checkpoints restore.
            seed=int(torch.randint(2**62, ())) + self.accelerator.process_index,
            routes=hasattr(self._config, "num_experts_per_tok"),
            adapter=self._link.adapter,
        )

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        # TRL's own condition for taking the log-probabilities once before any update.
        steps = self.args.steps_per_generation * self.num_iterations
        self._passes = ["fresh"] if self.args.gradient_accumulation_steps % steps else []
        output = super()._generate_and_score_completions(inputs)
        # TRL shuffles and splits a list along with the tensors.
        return output | {"rollouts": self._rollouts}

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        self._enter_exact_mode()  # A resumed run may start on saved rollouts.
        self._until_backward.close()
        self._rollouts = inputs["rollouts"]
        self._passes = ["updated" if "old_per_token_logps" in inputs else "fresh"]
        # In the loss, this flag does nothing but switch on the importance correction.
        self.use_vllm = True
        try:
            return super()._compute_loss(model, inputs)  # type: ignore[no-untyped-call]
        finally:
            self.use_vllm = False

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        *_: Any,
        **__: Any,
    ) -> Any:
        """Works from the rollouts, and returns TRL's layout: [rows, completion length]."""
        purpose = self._passes.pop() if self._passes else "reference"
        size = batch_size or len(self._rollouts)
        logprobs, entropies, aux_losses, reports = [], [], [], []
        for start in range(0, len(self._rollouts), size):
            batch = collate(self._rollouts[start : start + size]).to(input_ids.device)
            with ExitStack() as stack:
                choices = None
                if batch.routes is not None and purpose != "reference":
                    scope = self._until_backward if torch.is_grad_enabled() else stack
                    replay = replay_routes(model, batch.routes, force=self._replay)
                    choices = scope.enter_context(replay)
                stack.enter_context(self.accelerator.autocast())
                values, entropy, aux_loss = self._forward(model, batch, compute_aux_loss)
            logprobs.append(_completions(values, batch, logits_to_keep))
            entropies.append(_completions(entropy, batch, logits_to_keep))
            aux_losses.append(aux_loss)
            if purpose == "fresh":
                reports.append(measure_mismatch(values, batch, router_choices=choices))
                self._watchdog.check(values, batch, self._link.version_at(self.state.global_step))
        if reports:
            mismatch = Mismatch.combine(gather_object(reports))
            metrics = self._metrics["train" if self.model.training else "eval"]
            for name in ("kl", "max_gap", "routes_differing"):
                metrics[f"mismatch/{name}"].append(getattr(mismatch, name))
        return (
            torch.cat(logprobs),
            torch.cat(entropies) if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )

    def _forward(self, model: Any, batch: Batch, aux_loss: bool) -> tuple[Tensor, Tensor, Any]:
        """Log-probabilities and entropies in the batch's layout, and the load-balancing loss."""
        options = {"output_router_logits": True} if aux_loss else {}
        inputs = batch.model_inputs() | options
        family = all_families().get(family_name(self._config.model_type), Family())
        if self._exact:
            output: Any = exact_logprobs(model, batch, entropy=True, **options)
            logprobs, entropy = output.logprobs, output.entropy
        elif batch.support_sizes is None and family.trl_fused_head:
            del inputs["logits_to_keep"]
            labels = batch.input_ids.masked_fill(~batch.completion_mask, -100)
            output = model(**inputs, labels=labels, fused_lm_head=True)
            logprobs, entropy = pad(output.log_probs, (1, 0)), output.entropy
        else:
            # TRL's fused head cannot truncate to top-k or top-p, nor find every family's decoder.
            output = model(**inputs)
            logprobs = token_logprobs(output.logits, batch)
            with torch.set_grad_enabled(torch.is_grad_enabled() and self._entropy_bonus_enabled):
                entropy = entropy_from_logits(output.logits[:, :-1] / self.temperature)
        if aux_loss and getattr(output, "aux_loss", None) is None:
            raise ValueError(
                f"transformers has no load-balancing loss for {self._config.model_type}: "
                "set router_aux_loss_coef=0"
            )
        if entropy is None:  # The reference model's head computes none.
            entropy = torch.zeros_like(logprobs)
        entropy = pad(entropy, (logprobs.shape[1] - entropy.shape[1], 0))
        return logprobs, entropy, getattr(output, "aux_loss", None)


def _stop_strings(generation_kwargs: dict[str, Any]) -> list[str]:
    stops: list[str] = []
    for key in _STOP_KEYS:
        value = generation_kwargs.get(key) or []
        strings = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"generation_kwargs[{key!r}] must be non-empty strings, not {value!r}")
        stops += strings
    return stops


def _completions(values: Tensor, batch: Batch, width: int) -> Tensor:
    """Moves each row's completion to the first of `width` columns, with 0 for a tool's tokens."""
    # TRL narrows a batch to its unmasked completions, so one that it masked may be cut.
    columns = torch.arange(width, device=values.device)
    starts = batch.completion_mask.int().argmax(dim=1, keepdim=True)
    drawn = values.masked_fill(~batch.completion_mask, 0)
    return pad(drawn, (0, width)).gather(1, starts + columns)
