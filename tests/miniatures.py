"""Small models with random weights, saved by diffusers."""

import diffusers
import torch


def perturbed(network, seed=0):
    """Norms and biases start as ones and zeros, which would hide their being left out."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return network.eval()


def tiny_unet(**changes):
    torch.manual_seed(0)
    config = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 16,
    }
    return perturbed(diffusers.UNet2DModel(**{**config, **changes}))


def save_tiny_ddpm(folder, scheduler=None, **options):
    diffusers.DDPMPipeline(tiny_unet(), scheduler or diffusers.DDPMScheduler()).save_pretrained(folder, **options)
    return folder


def ddim_pictures(model, seeds, steps):
    """What diffusers' DDIMPipeline makes, with trailing spacing and a generator for each picture."""
    pipeline = diffusers.DDIMPipeline.from_pretrained(model)
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    pipeline.set_progress_bar_config(disable=True)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return pipeline(len(seeds), generators, num_inference_steps=steps).images
