"""The table of settings, in groups.

A field that is added to one of them reaches the command line, Python, batches, routes and records.
"""

from dataclasses import dataclass, replace

from sdrt.declarations.settings.basic import BasicSettings
from sdrt.declarations.settings.control import ControlSettings
from sdrt.declarations.settings.faces import FaceSettings
from sdrt.declarations.settings.finishing import FinishingSettings
from sdrt.declarations.settings.inpainting import InpaintingSettings
from sdrt.declarations.settings.sampling import SamplingSettings
from sdrt.declarations.settings.video import VideoSettings
from sdrt.declarations.table import table_of
from sdrt.graph.padding import Axes
from sdrt.sampling.denoiser import Guidance
from sdrt.sampling.solvers import SOLVERS


@dataclass(frozen=True, kw_only=True)
class Settings(
    VideoSettings, FaceSettings, ControlSettings, InpaintingSettings, FinishingSettings, SamplingSettings, BasicSettings
):
    """What a generation is asked for. A family gets them complete: the model's defaults stand for those left out."""

    def seeds_of(self, picture: int) -> dict[str, int]:
        """Return the seeds of one picture of the batch. Variations share a seed, as in A1111."""
        if self.variation_strength:
            return {"seed": self.seed, "variation_seed": self.variation_seed + picture}
        return {"seed": self.seed + picture}

    @property
    def is_guided(self) -> bool:
        """Whether the negative prompt has a say, at any step."""
        return self.guidance_terms.reads_negative or self.high_noise_cfg_scale not in (0, 1)

    @property
    def guidance_terms(self) -> Guidance:
        reads_negative = self.cfg_scale != 1 or SOLVERS[self.sampling_method].reads_negative
        return Guidance(reads_negative, self.cfg_scale, self.guidance_rescale, self.slg_scale)

    @property
    def for_high_noise(self) -> "Settings":
        """The settings as the first of two experts has them."""
        return replace(self, cfg_scale=self.high_noise_cfg_scale or self.cfg_scale)

    @property
    def adds_noise(self) -> bool:
        """Whether the sampler draws noise as it goes."""
        solver = SOLVERS[self.sampling_method]
        return solver.always_adds_noise or solver.eta_for(self.eta) > 0

    @property
    def circular_axes(self) -> Axes:
        return Axes(rows=self.circular or self.circulary, columns=self.circular or self.circularx)


SETTINGS = table_of(Settings)
GROUPS = {
    "basic": table_of(BasicSettings),
    "sampling": table_of(SamplingSettings),
    "upscaling": table_of(FinishingSettings),
    "inpainting": table_of(InpaintingSettings),
    "control": table_of(ControlSettings),
    "faces": table_of(FaceSettings),
    "video": table_of(VideoSettings),
}
