"""The reference: diffusers' own pipeline, loaded by its own loader, answering the requests that Omni answers."""

from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers

from bench.peer import quantize
from tests.reference.client import Pixels, Request
from tests.reference.families import FAMILIES
from tests.reference.stages import StageInputs, Tensor, crop


class Reference:
    """A checkpoint in diffusers. It computes in true f32, without TF32, until `convert_to_bf16` is called."""

    def __init__(self, model: Path | str, device: str = "cpu", **loaded: object) -> None:
        """Load the checkpoint, except for the components that are given."""
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
        self.device = device
        self.pipe = diffusers.DiffusionPipeline.from_pretrained(
            str(model), dtype=torch.float32, device_map=device, **loaded
        )
        self.pipe.set_progress_bar_config(disable=True)
        self._family = FAMILIES[type(self.pipe).__name__]

    def convert_to_bf16(self) -> None:
        """Become what loading in bf16 gives. `Module.to` would also round the encoder's RoPE frequencies."""
        for part in (self.pipe.text_encoder, self.pipe.transformer, self.pipe.vae):
            for parameter in part.parameters():
                parameter.data = parameter.data.bfloat16()

    @torch.no_grad()
    def convert_to_fp8(self) -> None:
        """Give the DiT the row-scaled FP8 layers that the benchmarks' peer has. Convert to bf16 first."""
        quantize(self.pipe.transformer)

    def pictures(self, request: Request) -> list[Pixels]:
        """Draw a request's pictures one at a time, picture i from seed + i."""
        images = (self._generate(request, request.seed + i, "pil") for i in range(request.n))
        return [crop(np.array(image), request) for image in images]

    @torch.no_grad()
    def embed(self, prompt: str) -> Tensor:
        """Return the prompt's embedding as [tokens, width]."""
        return _to_host(self._family.embed(self.pipe, prompt))

    def stage_inputs(self, request: Request) -> StageInputs:
        """Denoise the request's first picture, and take realistic inputs for each stage from it."""
        clean = _to_host(self._family.planes(self.pipe, self._generate(request, request.seed, "latent"), request))
        noise = np.random.default_rng(0).standard_normal(clean.shape, dtype=np.float32)
        sigma = self._family.sigma
        noisy = ((1 - sigma) * clean + sigma * noise).astype(np.float32)
        return StageInputs(request.prompt, self.embed(request.prompt), noisy, clean, sigma)

    @torch.no_grad()
    def stages(self, inputs: StageInputs) -> dict[str, Tensor]:
        """Run each stage alone, with the casts that the pipeline makes."""
        image = self._family.decode(self.pipe, self._to_device(inputs.clean))
        return {"embedding": self.embed(inputs.prompt), "velocity": self.velocity(inputs), "image": _to_host(image)}

    @torch.no_grad()
    def velocity(self, inputs: StageInputs) -> Tensor:
        """Run the DiT once."""
        embedding, noisy = self._to_device(inputs.embedding), self._to_device(inputs.noisy)
        sigma = torch.tensor([inputs.sigma], device=self.device)
        return _to_host(self._family.velocity(self.pipe, embedding, noisy, sigma))

    def _to_device(self, values: Tensor) -> torch.Tensor:
        return torch.tensor(values, device=self.device).to(self.pipe.transformer.dtype)

    def _generate(self, request: Request, seed: int, output_type: str) -> Any:  # noqa: ANN401 (follows output_type)
        generator = torch.Generator(request.generator_device or "cpu").manual_seed(seed)
        width, height = request.generated_size()
        options = self._family.options(self.pipe, request, generator)
        if request.steps is None or any(value is None for value in options.values()):
            raise ValueError("state the steps and the guidance: diffusers' defaults are not Omni's")
        if request.flow_shift is not None or request.lora:
            raise ValueError("diffusers' pipeline takes no flow_shift or lora: change its scheduler or its weights")
        return self.pipe(
            request.prompt,
            width=width,
            height=height,
            num_inference_steps=request.steps,
            generator=generator,
            output_type=output_type,
            **options,
        ).images[0]


def _to_host(tensor: torch.Tensor) -> Tensor:
    return tensor.float().contiguous().cpu().numpy()
