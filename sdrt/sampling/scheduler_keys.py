"""Every key that diffusers reads from a scheduler's configuration.

A configuration keeps the keys of the classes that it was derived from, so all classes share one list.
"""

from dataclasses import replace

from sdrt.sampling.defaults import DIFFUSION_SCHEDULERS, FLOW_SCHEDULERS, PLAIN_OPTIONS
from sdrt.weights.known_keys import DIFFUSERS, INDEX_FACTS, OFF
from sdrt.weights.vetting import Keys

_SCHEDULER_OBEYED = f"{' '.join(PLAIN_OPTIONS)} {' '.join(INDEX_FACTS)} sdrt_*"
_SOLVER_DETAILS = (  # of solvers that sdrt lacks, or with no effect unless another option is on
    "variance_type lower_order_final euler_at_final predict_x0 disable_corrector solver_p tau_func "
    "predictor_order corrector_order noise_sampler_seed dynamic_thresholding_ratio sample_max_value tensor_format"
)
_SHIFTS = "shift base_shift max_shift base_image_seq_len max_image_seq_len"
DIFFUSION_SCHEDULER = Keys(
    obeyed=f"{_SCHEDULER_OBEYED} num_train_timesteps beta_start beta_end beta_schedule trained_betas "
    "rescale_betas_zero_snr timestep_spacing steps_offset set_alpha_to_one clip_sample_range",
    harmless=f"{_SOLVER_DETAILS} flow_shift time_shift_type shift_terminal",
    only={
        "_class_name": tuple(DIFFUSION_SCHEDULERS),
        "prediction_type": ("epsilon", "v_prediction", "sample"),
        "timestep_type": ("discrete",),
        "predict_epsilon": (True,),
        **dict.fromkeys(["thresholding", "use_flow_sigmas", "use_dynamic_shifting"], OFF),
    },
    library=DIFFUSERS,
)
FLOW_SCHEDULER = Keys(
    obeyed=f"{_SCHEDULER_OBEYED} {_SHIFTS} use_dynamic_shifting",
    harmless="training_shift upscale_mode",
    only={
        "_class_name": tuple(FLOW_SCHEDULERS),
        "num_train_timesteps": (1000,),
        "time_shift_type": ("exponential", "linear"),
        **dict.fromkeys(["invert_sigmas", "shift_terminal", "scale_factors"], OFF),
    },
    library=DIFFUSERS,
)
STRETCHED_FLOW_SCHEDULER = replace(
    FLOW_SCHEDULER,
    obeyed=f"{FLOW_SCHEDULER.obeyed} shift_terminal",
    only={key: values for key, values in FLOW_SCHEDULER.only.items() if key != "shift_terminal"},
)
