"""The table of solvers, which other tools call samplers. Each takes the sample from `sigma` to `next_sigma`."""

from collections.abc import Callable
from typing import NamedTuple

from sdrt.sampling import multistep, single_step
from sdrt.sampling.denoiser import GuidedDenoiser
from sdrt.sampling.noise import Array
from sdrt.sampling.schedules import Step
from sdrt.sampling.stepping import SolverState


class Solver(NamedTuple):
    step: Callable[[GuidedDenoiser, Array, Step, SolverState], Array]
    a1111_name: str = ""  # where several have one name, it is read as the first of them
    a1111_schedule: str = ""  # what "Automatic" means there, if not the model's schedule
    schedule: str = ""  # the one that it was made for
    unit_start: bool = False  # it starts from what the network sees as pure noise, and not from sigma times that
    eta: float | None = None  # its default, if it takes one
    always_adds_noise: bool = False
    reads_negative: bool = False  # even at a cfg_scale of 1

    def eta_for(self, asked: float | None) -> float:
        if self.eta is None:
            return 0
        return self.eta if asked is None else asked


SOLVERS = {
    "euler": Solver(single_step.euler, "Euler"),
    "euler_a": Solver(single_step.euler_ancestral, "Euler a", eta=1),
    "heun": Solver(single_step.heun, "Heun"),
    "dpm2": Solver(single_step.dpm2, "DPM2", "karras"),
    "dpm++2m": Solver(multistep.dpmpp_2m, "DPM++ 2M", "karras"),
    "dpm++2mv2": Solver(multistep.dpmpp_2m_v2, "DPM++ 2M v2", schedule="karras"),
    "dpm++2s_a": Solver(single_step.dpmpp_2s_ancestral, "DPM++ 2S a", "karras", eta=1),
    "dpm++_sde": Solver(single_step.dpmpp_sde, "DPM++ SDE", "karras", eta=1),
    "dpm++2m_sde": Solver(multistep.dpmpp_2m, "DPM++ 2M SDE", "exponential", eta=1),
    "dpm++2m_sde_bt": Solver(multistep.dpmpp_2m_brownian, "DPM++ 2M SDE BT", "exponential", eta=1),
    "dpm++3m_sde": Solver(multistep.dpmpp_3m_sde, "DPM++ 3M SDE", "exponential", eta=1),
    "lcm": Solver(single_step.lcm, "LCM", schedule="lcm", unit_start=True, always_adds_noise=True),
    "tcd": Solver(single_step.tcd, "TCD", schedule="lcm", unit_start=True, eta=0),
    "ddim_trailing": Solver(single_step.ddim, "DDIM", schedule="trailing", unit_start=True, eta=0),
    "ddim": Solver(single_step.ddim, "DDIM", unit_start=True, eta=0),
    "pndm": Solver(multistep.pndm, "PLMS", "leading", unit_start=True),
    "ipndm": Solver(multistep.ipndm, "IPNDM"),
    "lms": Solver(multistep.lms, "LMS"),
    "ipndm_v": Solver(multistep.lms, "IPNDM_V"),
    "unipc": Solver(multistep.unipc, "UniPC", unit_start=True),
    "res_multistep": Solver(multistep.res_multistep, "Res Multistep", eta=0),
    "res_2s": Solver(single_step.res_2s, "Res 2s", eta=0),
    "er_sde": Solver(multistep.er_sde, "ER SDE", always_adds_noise=True),
    "euler_cfg_pp": Solver(single_step.euler_cfg_pp, "Euler CFG++", reads_negative=True),
    "euler_a_cfg_pp": Solver(single_step.euler_cfg_pp, "Euler a CFG++", eta=1, reads_negative=True),
    "euler_ge": Solver(multistep.gradient_estimation, "Euler GE", eta=0),
}
