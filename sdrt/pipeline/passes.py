"""The passes of a generation: the first, then that of hires fix, then the refiner's."""

from dataclasses import dataclass, replace
from typing import Literal

from sdrt.declarations.checking import rounded_size
from sdrt.declarations.limits import MAX_SIDE, MAX_STEPS
from sdrt.declarations.settings import Settings
from sdrt.errors import SettingError
from sdrt.families.base import Family, can_encode
from sdrt.pictures.inputs import Inputs
from sdrt.pipeline.prompting import Prompts
from sdrt.sampling.levels import Levels
from sdrt.sampling.schedules import Step, given_steps, plan_steps
from sdrt.sampling.strength import steps_for_strength
from sdrt.sampling.upscalers import UPSCALERS, Upscaler
from sdrt.text.scheduling import Schedule


@dataclass(frozen=True)
class Pass:
    """One model's run of steps, at one size."""

    model: Family
    settings: Settings  # with this pass's size, and the steps of its whole schedule
    prompts: Schedule
    start: Literal["noise", "picture", "upscaled"]  # of the schedule
    switch_at: float = 1  # the share of the timesteps after which the refiner takes over
    continues: bool = False  # it is the refiner's, and takes the rest of the schedule of the pass before

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.model.latent_shape(self.settings)

    def variants(self) -> list[Settings]:
        """List the settings as a family sees them: once for each distinct form that the prompts take."""
        texts = self.prompts.variants
        return [replace(self.settings, prompt=prompt, negative_prompt=negative) for prompt, negative in texts]

    def variant_at(self, step: int) -> int:
        return self.prompts.by_step[min(step, len(self.prompts.by_step) - 1)]

    def schedule(self, levels: Levels) -> list[Step]:
        """Choose the steps from this pass's start to the clean picture."""
        settings = self.settings
        levels = replace(levels, pixels=settings.width * settings.height)
        if self.start == "upscaled":
            if settings.hires_sigmas:
                return given_steps(settings.hires_sigmas, levels)
            count = min(settings.steps, len(levels.sigmas))
            return plan_steps(settings.scheduler, levels, count)[-settings.hires_steps :]
        if settings.sigmas:
            steps = given_steps(settings.sigmas, levels)
        else:
            steps = plan_steps(settings.scheduler, levels, settings.steps + settings.high_noise_steps)
        return steps_for_strength(steps, levels, settings.strength) if self.start == "picture" else steps

    def high_noise_steps(self, schedule: list[Step], levels: Levels) -> int:
        """Count the steps that the first of two experts takes."""
        if self.settings.high_noise_steps or not self.settings.moe_boundary:
            return self.settings.high_noise_steps
        return sum(levels.timestep(step.sigma) >= self.settings.moe_boundary for step in schedule)

    def own_steps(self, schedule: list[Step], levels: Levels) -> range:
        """Return the numbers of the steps that this pass takes. As in diffusers, the switch is by timestep."""
        if self.switch_at == 1:
            return range(len(schedule))
        cutoff = round(len(levels.sigmas) * (1 - self.switch_at))
        before = sum(round(levels.timestep(step.sigma), 3) >= cutoff for step in schedule)
        return range(before, len(schedule)) if self.continues else range(before)


def plan_passes(
    model: Family, refiner: Family | None, settings: Settings, prompts: Prompts, inputs: Inputs | None
) -> list[Pass]:
    """List the passes that the settings ask for."""
    steps = settings.steps if settings.sigmas else settings.steps + settings.high_noise_steps
    passes = [Pass(model, settings, prompts.schedule(steps), "picture" if inputs else "noise")]
    if settings.hires:
        _check_hires(model, settings, inputs)
        enlarged = _hires_settings(settings, model.size_multiple)
        passes.append(Pass(model, enlarged, prompts.schedule(enlarged.hires_steps), "upscaled"))
    if refiner and settings.refiner_switch_at < 1:
        last = replace(passes.pop(), switch_at=settings.refiner_switch_at)
        passes += [last, replace(last, model=refiner, continues=True)]
    return passes


def _check_hires(model: Family, settings: Settings, inputs: Inputs | None) -> None:
    if inputs and inputs.mask:
        raise SettingError("hires would redraw what the mask keeps. Inpaint first, and then enlarge that picture.")
    if not UPSCALERS.get(settings.hires_upscaler, Upscaler()).of_latents and not can_encode(model):
        raise SettingError(f"{model.name} models take no input picture, so hires_upscaler must be Latent")


def _hires_settings(settings: Settings, size_multiple: int) -> Settings:
    """Settle the second pass's size and steps.

    As in A1111, it runs exactly `hires_steps`, which are the last of a schedule that is longer by the strength.
    """
    width, height = hires_size(settings, size_multiple)
    steps = settings.hires_steps or settings.steps
    strength = settings.hires_denoising_strength
    whole_schedule = int(round(steps / strength, 5))
    if strength < 1:
        whole_schedule = max(whole_schedule, steps + 1)  # or it would start from pure noise
    return replace(settings, width=width, height=height, steps=min(whole_schedule, MAX_STEPS), hires_steps=steps)


def hires_size(settings: Settings, size_multiple: int) -> tuple[int, int]:
    """Return the width and the height after hires fix."""
    scale = settings.hires_scale
    if settings.hires_width:
        scale = settings.hires_width / settings.width
    elif settings.hires_height:
        scale = settings.hires_height / settings.height
    width = settings.hires_width or round(settings.width * scale)
    height = settings.hires_height or round(settings.height * scale)

    width, height = rounded_size(width, height, size_multiple)
    if width < settings.width or height < settings.height or max(width, height) > MAX_SIDE:
        raise SettingError(
            f"hires would turn {settings.width}x{settings.height} into {width}x{height}. "
            f"Give it a size that is no smaller, with sides of up to {MAX_SIDE:,}."
        )
    return width, height
