"""The shapes of replies, for /openapi.json. The tests hold real replies against them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from sdrt.server import jobs


class Reply(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class Error(Reply):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    status: int = Field(description="HTTP's. After 429 or 503, send the request again.")


class Failure(Reply):
    error: Error
    detail: str = Field(description="The message again")


class Status(Reply):
    status: Literal["alive", "ready"]


class Remarks(Reply):
    warnings: list[str] = Field(description="What was not done quite as it was asked")
    ignored: list[str] = Field(description="The fields that had no effect")


# sdrt's


class JobPicture(Reply):
    url: str
    width: int
    height: int
    settings: dict[str, Any] = Field(description="As the picture records them")


class Job(Reply):
    id: str
    status: jobs.Status
    queue_position: int = Field(description="1 if it is next, and 0 if it waits no more")
    stage: Literal["prepare", "condition", "sample", "decode", "finish"] | None
    steps_done: int
    steps: int = Field(description="Of all its pictures; 0 until the first is done")
    preview: str | None = Field(description="A data URL, if asked for")
    pictures_wanted: int
    pictures: list[JobPicture]
    warnings: list[str]
    error: Error | None


class Choices(Reply):
    selected: str = Field(description="The model of a job that names none")
    defaults: dict[str, Any] = Field(description="Of every setting, where the model has none of its own")
    choices: dict[str, list[str]]


class Model(Reply):
    name: str
    family: str
    defaults: dict[str, Any]
    takes: list[str] = Field(description="Of the prompt, the input pictures and video_frames")
    loaded_with: dict[str, str] = Field(description="Its parts, add-ons and options, as pictures record them")


class Record(Reply):
    settings: dict[str, Any] = Field(description="Empty if it records none")


# OpenAI's


class OpenaiModel(Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class OpenaiModels(Reply):
    object: Literal["list"]
    data: list[OpenaiModel]


class OpenaiImage(Reply):
    b64_json: str = ""
    url: str = ""
    seed: int


class OpenaiImages(Remarks):
    created: int
    output_format: str
    data: list[OpenaiImage]


# A1111's


class Generated(Remarks):
    images: list[str] = Field(description="PNG files in base 64")
    parameters: dict[str, Any]
    info: str = Field(description="JSON, with the settings and `all_seeds`")


class Enlarged(Remarks):
    image: str | None
    html_info: str


class Options(Reply):
    sd_model_checkpoint: str
    CLIP_stop_at_last_layers: int
    sd_vae: str
    randn_source: str = ""
    sdrt_defaults: dict[str, Any]


class Warnings(Reply):
    warnings: list[str]


class State(Reply):
    job_count: int
    interrupted: bool
    sampling_step: int
    sampling_steps: int


class Progress(Reply):
    progress: float
    eta_relative: float
    state: State
    queue_position: int | None
    current_image: str | None


class Named(Reply):
    """An item of a listing."""

    name: str
    alias: str = ""
    aliases: list[str] = []
    options: dict[str, Any] = {}
    label: str = ""
    scale: int = 0


class File(Reply):
    model_name: str
    filename: str
    title: str = ""
    hash: None = None
