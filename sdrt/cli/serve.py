"""sdrt serve"""

import argparse
import os

from sdrt.cli import common, flags, runtime_flags, sdcpp_flags
from sdrt.declarations import checking
from sdrt.errors import SettingError


def add_to(commands: common.Commands) -> None:
    summary = "keep a model loaded behind the OpenAI and A1111 routes"
    usage = "%(prog)s -m MODEL [flags] [settings, for requests that do not say]"
    parser = common.add_command(commands, "serve", summary, run, usage=usage)
    flags.add_model_flags(parser)
    add = parser.add_argument
    add(
        "--host",
        "--listen-ip",
        "-l",
        default="127.0.0.1",
        help="any but loopback needs --api-key (default: %(default)s)",
    )
    add("--port", "--listen-port", type=int, default=1234, help="0 takes a free one (default: %(default)s)")
    add("--api-key", help="what clients must send (default: $SDRT_API_KEY, which other users cannot see)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a name by which clients reach this machine")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a site whose pages may call the server")
    add("--max-queue", type=int, default=16, metavar="N", help="jobs that may wait (default: %(default)s)")
    add("--max-side", type=int, default=4096, metavar="PIXELS", help="of a picture (default: %(default)s)")
    add("--max-batch", type=int, default=16, metavar="N", help="pictures in a request (default: %(default)s)")
    flags.add_setting_flags(parser)
    flags.add_runtime_flags(parser)
    sdcpp_flags.add_idle_flags(flags.page(parser, "sdcpp"))


def run(arguments: argparse.Namespace) -> None:
    common.require_extra("serve", "fastapi", "uvicorn", "python_multipart")
    from sdrt.server import app, guard, jobs, library, service

    key = arguments.api_key or os.environ.get("SDRT_API_KEY")
    if not key and not guard.is_loopback(arguments.host):
        raise SettingError(f"anyone who can reach {arguments.host!r} could use this machine; give an --api-key")
    if min(arguments.max_queue + 1, arguments.max_side, arguments.max_batch) < 1:
        raise SettingError("--max-side and --max-batch must be at least 1, and --max-queue at least 0")
    model = flags.chosen_model(arguments)
    defaults = checking.check(flags.setting_values(arguments))
    with app.listen(arguments.host, arguments.port) as listener:
        options = flags.folder_options(arguments) | runtime_flags.options(arguments)
        models = library.Library(model, flags.part_options(arguments), options)
        worker = jobs.Worker(models, arguments.max_queue, arguments.update)
        worker.pipeline.checker()(defaults)
        sdcpp_flags.check_model_args(arguments, worker.pipeline.loaded.model)
        served = service.Service(worker, arguments.max_side, arguments.max_batch, defaults)
        guarded = app.make_app(served, key, [arguments.host, *arguments.allow_host], arguments.allow_origin)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        print(f"serving {common.printable(worker.selected)} at http://{address}", flush=True)
        try:
            app.Server(guarded, served).run([listener])
        finally:
            worker.close()
