"""Giving a model's mixtures of experts a form that traces, and that passes/experts/ reads.

An export is checked against the model as it was, so a stand-in that no longer fits its class fails that check.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def traceable(model: Any) -> Iterator[None]:
    """Let any experts gather their weights for each token. Only that form traces, but it is too costly to run."""
    with ExitStack() as undo:
        if hasattr(model, "set_experts_implementation"):
            undo.callback(model.set_experts_implementation, model.get_experts_implementation())
            model.set_experts_implementation("batched_mm")
        for module in model.modules():
            if type(module).__name__ == "Llama4TextMoe":
                undo.enter_context(patch.object(module, "forward", partial(_llama4_mixture, module)))
                undo.enter_context(patch.object(module.experts, "forward", partial(_llama4_experts, module.experts)))
            elif type(module).__name__ == "DbrxExperts":
                for name, weight in list(module.mlp.named_parameters()):
                    stack = torch.nn.Parameter(weight.view(module.num_experts, -1, module.hidden_size))
                    undo.callback(setattr, module.mlp, name, weight)
                    setattr(module.mlp, name, stack)
                undo.enter_context(patch.object(module, "forward", partial(_dbrx_experts, module.mlp)))
            elif type(module).__name__ == "Llama4TextRotaryEmbedding":
                undo.enter_context(patch.object(module, "forward", partial(_as_real, module.forward)))
                undo.enter_context(patch(f"{type(module).__module__}.apply_rotary_emb", _llama4_rope))
        yield


def _dbrx_experts(mlp: Any, x: Any, ids: Any, shares: Any) -> Any:
    """DBRX loops over the experts that have tokens. Here each pair of a token and an expert has its own product."""
    top_k, hidden = ids.shape[-1], x.shape[-1]
    rows, ids = x.reshape(-1, hidden).repeat_interleave(top_k, dim=0)[..., None], ids.reshape(-1)
    inner = mlp.activation_fn(torch.bmm(mlp.w1[ids], rows).squeeze(-1)) * torch.bmm(mlp.v1[ids], rows).squeeze(-1)
    results = torch.bmm(inner[:, None], mlp.w2[ids]).reshape(-1, top_k, hidden)
    return (results * shares[..., None]).sum(1).reshape(x.shape)


def _llama4_mixture(module: Any, x: Any) -> tuple[Any, Any]:
    """Llama 4 sends every token through every expert, times a score that is 0 for all but the chosen ones.

    The score scales an expert's input. So here each scaled token stands alone, with one expert and a share of 1.
    """
    x, top_k = x.reshape(-1, module.hidden_dim), module.top_k
    logits = torch.nn.functional.linear(x, module.router.weight)
    chosen, ids = logits.topk(top_k, dim=1)
    scaled = (x[:, None] * chosen.sigmoid()[..., None]).reshape(-1, 1, module.hidden_dim)
    results = module.experts(scaled, ids.reshape(-1))
    y = (results * torch.ones_like(chosen).reshape(-1, 1, 1)).sum(1)
    return module.shared_expert(x) + (y if top_k == 1 else y.reshape(-1, top_k, module.hidden_dim).sum(1)), logits


def _llama4_experts(experts: Any, x: Any, ids: Any) -> Any:
    """It stands in for their own module, so that --include and --exclude find them by its name."""
    gate, up = torch.bmm(x, experts.gate_up_proj[ids]).chunk(2, dim=-1)
    return torch.bmm(experts.act_fn(gate) * up, experts.down_proj[ids])


def _as_real(forward: Any, *arguments: Any, **options: Any) -> Any:
    return torch.view_as_real(forward(*arguments, **options))


def _llama4_rope(q: Any, k: Any, turns: Any) -> tuple[Any, ...]:
    """Apply interleaved RoPE without complex numbers, which ONNX lacks. `turns` ends in a cosine and a sine."""
    cos, sin = (part.repeat_interleave(2, dim=-1)[:, :, None] for part in turns.unbind(-1))
    return tuple(x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2) * sin for x in (q, k))
