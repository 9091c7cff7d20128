"""`eager`: attention is computed by plain operations, with no fused kernel."""

from collections.abc import Callable
from typing import Any

import torch

from trainwreck.why.patches import experiment


@experiment.around
def eager_model(create: Callable[..., None], model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    config._attn_implementation = "eager"
    create(model, config, *args, **kwargs)


def math_kernel_only(*_: Any) -> None:
    """For models that call `scaled_dot_product_attention` themselves. These flags hold for the CPU too."""
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
